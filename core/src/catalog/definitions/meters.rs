//! Finding the meters of exchanges.

use std::sync::Arc;

use super::Definitions;
use crate::model::exchange_traffic::{ExchangeMeter, ExchangeTraffic};
use crate::model::message::{Address, TOPIC_EXCHANGE};

impl Definitions {
    /// That of the exchange to which a message with this address goes first.
    pub(crate) fn meter_for(&self, vhost: &str, address: &Address<'_>) -> Option<&Arc<ExchangeMeter>> {
        let vhost = self.vhosts.get(vhost)?;
        match address {
            Address::Queue(_) | Address::Exchange { exchange: "", .. } => Some(&vhost.default_meter),
            Address::Topic(_) => vhost.meters.get(TOPIC_EXCHANGE),
            Address::Exchange { exchange, .. } => vhost.meters.get(*exchange),
        }
    }

    /// On this node, of each exchange that has had any.
    pub(crate) fn exchange_traffic(&self, vhost: &str) -> Vec<(&str, ExchangeTraffic)> {
        let Some(vhost) = self.vhosts.get(vhost) else { return Vec::new() };
        let all = vhost.meters.iter().map(|(name, meter)| (name.as_str(), meter)).chain([("", &vhost.default_meter)]);
        all.map(|(name, meter)| (name, meter.read())).filter(|(_, traffic)| traffic.published > 0).collect()
    }
}
