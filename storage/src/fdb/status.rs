//! Reads FoundationDB's two status documents: how much room the cluster has, and why it cannot be reached.

use serde_json::Value;

/// The least that any storage or log server can still take before the cluster stops all transactions.
pub(super) fn free_bytes(cluster: &Value) -> Option<u64> {
    let data = &cluster["cluster"]["data"];
    let kinds = ["least_operating_space_bytes_storage_server", "least_operating_space_bytes_log_server"];
    kinds.iter().filter_map(|kind| data[kind].as_i64()).min().map(|bytes| bytes.max(0).unsigned_abs())
}

/// `cluster` is the key `\xFF\xFF/status/json` and `client` the library's own status. Either is null if it did not come.
pub(super) fn problem(cluster: &Value, client: &Value, has_certificate: bool) -> Option<String> {
    if cluster["client"]["database_status"]["available"] == true {
        return None;
    }
    let list = |value: &'_ Value| value.as_array().cloned().unwrap_or_default();
    let (connections, coordinators) = (list(&client["Connections"]), list(&client["Coordinators"]));
    let coordinators = coordinators.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(", ");
    let recovery = &cluster["cluster"]["recovery_state"];
    let is_reached = cluster["client"]["coordinators"]["quorum_reachable"] == true;
    Some(if connections.iter().any(|connection| connection["Compatible"] == false) {
        "the cluster runs another version of FoundationDB than this client library; their major and minor versions must \
         be the same"
            .into()
    } else if cluster.is_null() {
        "the cluster does not report its status".into()
    } else if matches!(recovery["name"].as_str(), Some("configuration_never_created" | "configuration_missing")) {
        "the cluster has no database yet; make one with `configure new` in fdbcli".into()
    } else if is_reached {
        let messages = list(&cluster["client"]["messages"]);
        let said = recovery["description"].as_str().or_else(|| messages.first()?["description"].as_str());
        format!("the coordinators answer, but the database is unavailable: {}", said.unwrap_or("no reason is given"))
    } else if !coordinators.contains(":tls") {
        format!(
            "no quorum of the coordinators ({coordinators}) answers; if the cluster uses TLS, their addresses in the \
             cluster file must end in `:tls`"
        )
    } else if has_certificate {
        format!(
            "no quorum of the coordinators ({coordinators}) answers over TLS; check that they run, and that each side \
             trusts the other's certificate"
        )
    } else {
        "the cluster file asks for TLS, but FDB_TLS_CERTIFICATE_FILE is not set".into()
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn foundationdb_has_as_much_room_as_its_fullest_server() {
        let data = |storage: i64, log: i64| {
            json!({"cluster": {"data": {
                "least_operating_space_bytes_storage_server": storage, "least_operating_space_bytes_log_server": log,
            }}})
        };
        assert_eq!([data(9, 7), data(-5, 7), Value::Null].map(|it| free_bytes(&it)), [Some(7), Some(0), None]);
    }

    #[test]
    fn foundationdb_that_cannot_be_reached_is_given_a_reason() {
        let client = |address: &str, is_compatible: bool| json!({"Coordinators": [address], "Connections": [{"Address": address, "Compatible": is_compatible}]});
        let reached = |state: &str| {
            json!({
                "client": {"coordinators": {"quorum_reachable": true}},
                "cluster": {"recovery_state": {"name": state, "description": "Recruiting."}},
            })
        };
        let unreached = json!({"client": {"coordinators": {"quorum_reachable": false}}});
        let (plain, tls) = ("127.0.0.1:4500", "127.0.0.1:4500:tls");
        for (cluster, client, has_certificate, expected) in [
            (Value::Null, client(plain, false), false, "another version"),
            (Value::Null, client(plain, true), false, "does not report its status"),
            (unreached.clone(), client(plain, true), false, "(127.0.0.1:4500) answers; if the cluster uses TLS"),
            (unreached.clone(), client(tls, true), false, "FDB_TLS_CERTIFICATE_FILE is not set"),
            (unreached, client(tls, true), true, "trusts the other's certificate"),
            (reached("configuration_never_created"), client(plain, true), false, "`configure new`"),
            (reached("recruiting_transaction_servers"), client(plain, true), false, "unavailable: Recruiting."),
        ] {
            let problem = problem(&cluster, &client, has_certificate).unwrap();
            assert!(problem.contains(expected), "{problem}");
        }
        let available = json!({"client": {"database_status": {"available": true}}});
        assert_eq!(problem(&available, &client(plain, true), false), None);
    }
}
