//! What the users of streams and of scheduled queues have in common: they come back after every fault.

use super::*;

pub(super) fn number_in(delivery: &Delivery) -> usize {
    str::from_utf8(delivery.parts().body.split(|byte| *byte == b' ').next().unwrap()).unwrap().parse().unwrap()
}

impl Simulation {
    /// A body that [`number_in`] reads. Now and then it is large enough to be a blob.
    pub(super) fn body_for(&self, number: usize) -> String {
        let padding = match self.pick(0..200) {
            0 => 100_000,
            1..20 => 5000,
            _ => 0,
        };
        format!("{number} {}", "x".repeat(padding))
    }

    pub(super) async fn until_done<T>(&self, attempt: impl AsyncFn(&Broker) -> Option<T>) -> T {
        for _ in 0..1000 {
            match attempt(&self.any_node().0).await {
                Some(done) => return done,
                None => pass(100).await,
            }
        }
        panic!("it never worked");
    }

    pub(super) async fn connect_again_and_again(&self, work: impl AsyncFn(&mut User)) {
        while !self.is_over.get() {
            let mut user = User::new(&self.any_node().0);
            let closing = user.client.closing();
            tokio::select! { biased; _ = closing => {}, () = work(&mut user) => {} }
            drop(user);
            pass(100).await;
        }
    }

    pub(super) async fn pause(&self, user: &mut User) {
        user.client.flush().await;
        let _ = tokio::time::timeout(Duration::from_millis(self.pick(1..300)), user.client.wait()).await;
        pass(self.pick(0..60)).await;
    }

    pub(super) async fn next_events(&self, user: &mut User) -> Vec<Event> {
        self.pause(user).await;
        std::iter::from_fn(|| user.client.next_event()).collect()
    }

    /// Consumes from a queue and claims from it, and settles each message a little later, as `settle` says.
    pub(super) async fn work_on(&self, name: &str, see: impl Fn(&Delivery), settle: impl Fn(&Delivery) -> Settlement) {
        let work = async |user: &mut User| {
            let Some(queue) = user.broker.queues().get(DEFAULT_VHOST, name).map(|queue| queue.id) else { return };
            let options = ConsumeOptions { limit: Some(self.pick(1..40) as u32), ..ConsumeOptions::default() };
            if !self.one_in(3) && user.client.consume(queue, options).await.is_err() {
                return;
            }
            let mut held: Vec<(Option<ConsumerId>, Delivery)> = Vec::new();
            while !self.is_over.get() && !self.one_in(100) {
                if self.one_in(4) {
                    user.client.take(queue, Take { wait: self.one_in(4), ..claim(self.pick(1..30) as u32) });
                }
                for (consumer, delivery) in held.extract_if(.., |_| !self.one_in(4)) {
                    match consumer {
                        Some(consumer) => user.client.settle(consumer, delivery.id, settle(&delivery)),
                        None => drop(user.client.settle_claims(queue, vec![delivery.id], settle(&delivery))),
                    }
                }
                let before = held.len();
                for event in self.next_events(user).await {
                    match event {
                        Event::Delivery(consumer, delivery) => held.push((Some(consumer), delivery)),
                        Event::Answer(_, Ok(Answer::Messages(taken, _))) => {
                            held.extend(taken.into_iter().map(|it| (None, it)))
                        }
                        Event::Answer(_, Ok(Answer::Count(_)) | Err(QueueError::Unavailable)) => {}
                        other => panic!("{other:?}"),
                    }
                }
                held[before..].iter().for_each(|(_, delivery)| see(delivery));
            }
        };
        self.connect_again_and_again(work).await;
    }
}
