//! A random operator, who inspects, tidies and redrives queues, and changes their rules while they are in use.

use serde_json::json;

use super::*;

impl Simulation {
    pub(super) async fn operate(self: Rc<Self>) {
        while !self.is_over.get() {
            pass(self.pick(1..600)).await;
            spawn_local(self.clone().intervene());
        }
    }

    /// Any call may fail. The model holds whether it took effect or not.
    async fn intervene(self: Rc<Self>) -> Option<()> {
        let (broker, queue) = (self.any_node().0, self.pick(0..QUEUES.len() as u64) as usize);
        let (id, everything) = (self.ids[queue], MessageId::MIN..=MessageId::MAX);
        match (self.pick(0..14), self.tidied) {
            (0, _) => {
                let newest = broker.queues().peek_newest(id, everything, 30, self.one_in(2)).await.ok()?;
                assert!(newest.is_sorted_by(|a, b| a.id < b.id), "the newest are out of order");
                for found in newest {
                    self.observe(queue, &Delivery { earlier_attempts: 0, ..found });
                }
            }
            (1..3, _) => broker.queues().peek(id, everything, 300).await.ok()?.iter().for_each(|found| {
                // It shows the attempts that are spent, and no further one is begun.
                self.observe(queue, &Delivery { earlier_attempts: 0, ..found.clone() });
            }),
            (3, _) => {
                let _ = broker.queues().redrive(&*broker.queues().get(DEFAULT_VHOST, "dead")?, self.pick(1..60)).await;
            }
            (4, _) => {
                let filter = ClaimFilter { ids: everything, max: 10, claimant: None, idle_ms: 0 };
                let ids = broker.queues().claims(id, filter).await.ok()?.iter().map(|claim| claim.id).collect();
                if self.one_in(2) {
                    return broker.queues().extend_claims(id, ids, None).await.ok().map(drop);
                }
                let (claimant, spends_attempt) = ("operator".into(), self.one_in(2));
                let reclaim = Reclaim { ids, idle_ms: 0, claimant, timeout_ms: None, spends_attempt };
                for delivery in broker.queues().reclaim(id, reclaim).await.ok()? {
                    self.observe(queue, &delivery);
                }
            }
            (5, _) if self.one_in(2) => drop(broker.topology().delete_policy(DEFAULT_VHOST, "random").await),
            (5, _) => drop(broker.topology().set_policy(self.random_policy()).await),
            (6..8, _) => self.use_passing_queue(&broker).await?,
            (8, Some(tidied)) => drop(broker.queues().purge(self.ids[tidied]).await),
            (9, Some(tidied)) => drop(broker.queues().trim(self.ids[tidied], self.pick(0..100), MessageId::MIN).await),
            (10, Some(tidied)) => {
                let found = broker.queues().peek(self.ids[tidied], everything, 100).await.ok()?;
                let ids = found.iter().map(|delivery| delivery.id).filter(|_| self.one_in(3)).collect();
                broker.queues().delete_messages(self.ids[tidied], ids).await.ok()?;
            }
            _ => model::check_counters(QUEUES[queue], &broker.queues().inspect(id).await.ok()?),
        }
        Some(())
    }

    fn random_policy(&self) -> Policy {
        let definition = match self.pick(0..3) {
            0 => json!({ "max-length": self.pick(0..200) }),
            1 => json!({ "message-ttl": self.pick(0..9000) }),
            _ => json!({ "delivery-limit": self.pick(0..3) }),
        };
        Policy {
            vhost: DEFAULT_VHOST.into(),
            name: "random".into(),
            pattern: format!("^{}$", QUEUES[self.pick(0..DEAD as u64) as usize]),
            apply_to: ApplyTo::All,
            priority: 0,
            definition: serde_json::from_value(definition).unwrap(),
        }
    }

    /// The rules by which a queue ends, or loses its messages with its node.
    async fn use_passing_queue(&self, broker: &Broker) -> Option<()> {
        let mut user = User::new(broker);
        let fired = vec![Message::new(&to_topic("fired", ""))];
        let spec = QueueSpec {
            durable: self.one_in(2),
            auto_delete: self.one_in(3),
            expires_ms: self.one_in(3).then(|| self.pick(1..5000)),
            exclusive_to: self.one_in(5).then(|| user.client.id()),
            trigger: self.one_in(2).then(|| Trigger { text: String::new(), messages: fired, debounce_ms: None }),
            topic_filter: Some("jobs/#".into()),
            ..QueueSpec::default()
        };
        let queue = broker.queues().declare(DEFAULT_VHOST, PASSING, spec).await.ok()?.queue.id;
        let options = ConsumeOptions { limit: Some(10), exclusive: self.one_in(4), ..ConsumeOptions::default() };
        user.client.consume(queue, options).await.ok()?;
        user.client.flush().await;
        pass(self.pick(0..2000)).await;
        model::check_counters(PASSING, &broker.queues().inspect(queue).await.ok()?);
        if self.one_in(5) {
            broker.queues().delete(queue, DeleteIf::default()).await.ok()?;
        }
        Some(())
    }
}
