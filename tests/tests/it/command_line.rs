//! The commands that manage a running triq, and `triq config`.

use std::io::Write;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::clients::command;
use crate::mqtt::Mqtt;
use crate::tls::Authority;
use crate::triq;

/// What to run commands with.
#[derive(Clone, Default)]
pub(crate) struct Shell(Vec<(&'static str, String)>);

impl Shell {
    pub(crate) fn at(address: std::net::SocketAddr) -> Self {
        Self::default().with("TRIQ_URL", address)
    }

    fn with(&self, name: &'static str, value: impl ToString) -> Self {
        Self([&self.0[..], &[(name, value.to_string())]].concat())
    }

    /// Words are split at spaces.
    pub(crate) fn start(&self, line: &str) -> Child {
        let mut command = Command::new(env!("CARGO_BIN_EXE_triq-under-test"));
        command.args(line.split(' ')).envs(self.0.iter().cloned());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    /// Standard output, or else standard error.
    pub(crate) fn feed(&self, line: &str, input: &[u8]) -> Result<String, String> {
        let mut child = self.start(line);
        child.stdin.take().unwrap().write_all(input).unwrap();
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap().trim_end().to_owned();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }

    #[track_caller]
    pub(crate) fn run(&self, line: &str) -> String {
        self.feed(line, b"").unwrap()
    }

    #[track_caller]
    pub(crate) fn failure(&self, line: &str) -> String {
        self.feed(line, b"").unwrap_err()
    }

    #[track_caller]
    pub(crate) fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{line} --json"))).unwrap()
    }
}

/// The same text as people's editors, and Windows, may save it.
pub(crate) fn saved_other_ways(text: &str) -> Vec<Vec<u8>> {
    let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
    let windows = format!("\u{FEFF}{}", text.replace('\n', "\r\n"));
    let others =
        [text.replace("  ", "\t"), text.replace('\n', "\r"), text.replace('\n', "  \n\n"), text.trim_end().into()];
    let encodings = [utf16(&windows, u16::to_le_bytes), utf16(&windows, u16::to_be_bytes)];
    others.into_iter().chain([windows]).map(String::into_bytes).chain(encodings).collect()
}

#[tokio::test]
async fn a_stream_is_made_and_read_and_its_groups_are_moved() {
    let triq = triq().start();
    let shell = Shell::at(triq.http);
    let words = |line: &str| shell.run(line).split_whitespace().collect::<Vec<_>>().join(" ");
    assert_eq!(shell.run("stream list"), "There are no streams.");
    assert_eq!(shell.run("stream create log --topic-filter log/# --max-length 10 --key message.topic"), "Created log.");
    let messages: Vec<_> = (0..4).map(|n| json!({"topic": "log/a", "payload": format!("m{n}\u{1b}")})).collect();
    assert_eq!(triq.json("POST", "/api/v5/publish/bulk", Some(&json!(messages))).0, 200);
    assert!(words("stream list").contains("log 4 12 0"));
    assert!(words("stream read log --from 2 -n 1").ends_with("log/a log/a 3 m2\\u{1b}"));
    assert_eq!(shell.json("stream read log --from 1h").as_array().unwrap().len(), 4);
    assert_eq!(shell.run("stream read log --from next"), "There is nothing from there on.");
    assert!(shell.failure("stream read log --from yesterday").starts_with("triq: from: must be first, last"));

    let created = shell.run("stream group create log audit --from first --max-deliveries 2 --order-key message.from");
    assert_eq!(created, "Created log::audit, which is 4 messages behind.");
    assert!(words("queue show log::audit").contains("group of log order key message.from"));
    assert_eq!(shell.run("stream group move log audit --to 3"), "Moved log::audit, which is 1 message behind.");
    assert!(words("stream group list log").ends_with("audit 1 0 0 3 10% 0"));
    let shown = words("stream show log");
    assert!(shown.contains("max length 10") && shown.contains("next offset 4") && shown.contains("audit"), "{shown}");
    assert_eq!(shell.run("stream group delete log audit"), "Deleted audit.");
    assert_eq!(shell.failure("stream group delete log audit"), "triq: Group not found");
    assert_eq!(shell.run("stream delete log"), "Deleted log.");
    assert_eq!(shell.failure("stream show log"), "triq: Message stream not found");
}

#[tokio::test]
async fn a_queue_shows_its_keys_and_delayed_messages_are_cancelled_and_sent() {
    let triq = triq().start();
    let shell = Shell::at(triq.http);
    shell.run(
        "queue create q --topic-filter t/# --order-key message.topic --dedup-window 1m --dedup-key message.payload",
    );
    let later = json!({"user_properties": {"x-opt-delivery-delay": "600000"}});
    let messages = json!([
        {"topic": "t/busy", "payload": "a"}, {"topic": "t/busy", "payload": "a"}, {"topic": "t/busy", "payload": "b"},
        {"topic": "t/1", "payload": "c", "properties": later}, {"topic": "t/1", "payload": "d", "properties": later},
        {"topic": "$delayed/600/t/2", "payload": "e"}, {"topic": "$delayed/601/t/2", "payload": "f"},
    ]);
    assert_eq!(triq.json("POST", "/api/v5/publish/bulk", Some(&messages)).0, 200);
    let shown = shell.run("queue show q").split_whitespace().collect::<Vec<_>>().join(" ");
    for part in ["order key message.topic", "dedup window ms 60000", "removed: duplicate 1", "SINCE t/busy 2"] {
        assert!(shown.contains(part), "{part} in {shown}");
    }
    for (place, id) in [(" --queue q", "id"), ("", "msgid")] {
        let waiting = shell.json(&format!("delayed list{place}"));
        let [first, second] = [0, 1].map(|at| waiting[at][id].as_str().unwrap());
        assert!(shell.run(&format!("delayed list{place} --after {first}")).lines().nth(1).unwrap().starts_with(second));
        assert_eq!(shell.run(&format!("delayed cancel {first}{place}")), format!("Cancelled {first}."));
        assert_eq!(shell.failure(&format!("delayed send {first}{place}")), "triq: No such message is waiting");
        assert_eq!(shell.run(&format!("delayed send {second}{place}")), format!("Sent {second}."));
    }
    let payloads = async || {
        shell.json("queue peek q").as_array().unwrap().iter().map(|it| it["payload"].clone()).collect::<Value>()
    };
    triq_tests::eventually(json!(["a", "b", "d", "f"]), payloads).await;
    assert_eq!(shell.run("delayed list --queue q"), "No message is delayed.");
}

#[tokio::test]
async fn a_queue_is_made_looked_into_redriven_purged_and_deleted() {
    let triq = triq().start();
    let shell = Shell::at(triq.http);
    assert_eq!(shell.run("queue list"), "There are no queues.");
    assert_eq!(shell.run("queue create jobs --topic-filter jobs/# --max-deliveries 1"), "Created jobs.");
    assert_eq!(shell.failure("queue create jobs"), "triq: Message queue already exists");
    assert!(shell.failure("queue create bad --retention soon").contains("\"soon\" is not a duration"));
    for body in ["first", "\u{1B}[2J\nforged"] {
        command::<u64>(&triq, &format!("PUBLISH jobs/a {body}")).await;
    }
    let [(id, _)]: [(String, Vec<String>); 1] = command::<Vec<_>>(&triq, "MQ POP jobs").await.try_into().unwrap();
    command::<u64>(&triq, &format!("MQ NACK jobs {id}")).await;
    let depths =
        async || shell.json("queue list").as_array().unwrap().iter().map(|it| it["depth"].clone()).collect::<Value>();
    triq_tests::eventually(json!([1, 1]), depths).await;

    let listed = "NAME          READY  UNACKED  CONSUMERS  BYTES  TOPIC FILTER  STALLED\n\
                  jobs          1      0        0          11     jobs/#        -\n\
                  jobs::mq:dlq  1      0        0          5      -             -";
    assert_eq!(shell.run("queue list"), listed);
    assert!(
        shell
            .run("queue show jobs")
            .lines()
            .any(|line| line.starts_with("removed: delivery limit") && line.ends_with(" 1"))
    );
    assert!(shell.run("queue peek jobs").ends_with("\\u{1b}[2J\\nforged"));
    assert_eq!(shell.json("queue peek jobs::mq:dlq")[0]["deaths"][0]["reason"], "delivery_limit");
    assert_eq!(shell.run("queue redrive jobs"), "Moved 1 message back from jobs::mq:dlq, which has 0 left.");
    assert_eq!(shell.run("queue purge jobs"), "Purged 2 messages.");
    assert_eq!(shell.run("queue delete jobs"), "Deleted jobs.");
    assert_eq!(shell.failure("queue show jobs"), "triq: Message queue not found");
}

#[test]
fn a_queue_is_shown_with_where_its_rules_come_from_and_what_is_wrong_with_them() {
    let triq = triq().start();
    let shell = Shell::at(triq.http);
    let warning = "Warning: No message has message.id.x, which a key expression reads.";
    assert!(shell.run("queue create q --retention 30d --max-deliveries 3 --order-key message.id.x").contains(warning));
    assert!(shell.run(r#"policy set cap ^q {"max-length":7}"#).contains("Warning: This also limits q::mq:dlq"));
    let shown = shell.run("queue show q").split_whitespace().collect::<Vec<_>>().join(" ");
    for expected in [
        "ttl ms 604800000 (from the setting mq.regular_queue_retention_period)",
        "max length 7 (from the policy cap)",
        "max deliveries 3 (its own)",
        warning,
    ] {
        assert!(shown.contains(expected), "{shown}");
    }
}

#[test]
fn policies_and_definitions_load_the_same_however_the_file_was_saved() {
    let triq = triq().start();
    let shell = Shell::at(triq.http);
    shell.run(r#"policy set MessageCountLimit IT/Helpdesk/Réquests {"max-length":1000,"overflow":"reject-publish"}"#);
    shell.run("queue create q --last-value --max-length 5");
    assert_eq!(shell.json("policy list")[0]["definition"], json!({"max-length": 1000, "overflow": "reject-publish"}));
    assert!(shell.failure(r#"policy set p . {"max-lenght":1}"#).contains("max-lenght"));

    let file = shell.run("definitions export -p /");
    assert!(file.contains("Réquests") && file.contains("message.from"), "{file}");
    for (number, bytes) in saved_other_ways(&file).into_iter().enumerate() {
        triq.request("PUT", &format!("/api/vhosts/v{number}"), None);
        assert_eq!(shell.feed(&format!("definitions import - -p v{number}"), &bytes).as_deref(), Ok("Imported."));
        assert_eq!(shell.run(&format!("definitions export -p v{number}")), file);
    }
    assert!(shell.feed("definitions import -", b"{\n\"queues\": [,]}").unwrap_err().contains("line 2"));
    let differing = br#"{"queus": [{}], "queues": [{"vhost": "/", "name": "q", "durable": false}]}"#;
    let report = shell.feed("definitions import -", differing).unwrap();
    assert!(
        report.starts_with("Imported.\nSkipped: section 'queus'\nLeft as it was: inequivalent arg 'durable'"),
        "{report}"
    );
    shell.run("policy delete MessageCountLimit");
    assert_eq!(shell.run("policy list"), "There are no policies.");
}

#[test]
fn users_are_managed_over_https() {
    let (authority, folder) = (Authority::new(), tempfile::tempdir().unwrap());
    let triq =
        authority.launch(folder.path()).arguments(&["--http", "tls://127.0.0.1:0", "--http", "127.0.0.1:0"]).start();
    let untrusting = Shell::default().with("TRIQ_URL", format!("https://{}", triq.address_of("http-tls").unwrap()));
    assert!(untrusting.failure("user list").contains("certificate"));
    let anyone = untrusting.with("TRIQ_CACERT", folder.path().join("ca.pem").display());
    let signed_in = |user: &str, password: &str| anyone.with("TRIQ_USER", user).with("TRIQ_PASSWORD", password);

    assert!(anyone.failure("user add root").contains("--new-password-file"));
    anyone.feed("user add root --role administrator --new-password-file -", b"first\n").unwrap();
    assert!(anyone.failure("user list").contains("give --user"));
    signed_in("root", "first").feed("user set-password root --new-password-file -", b"second").unwrap();
    assert_eq!(signed_in("root", "first").failure("user list"), "triq: the user name or the password is wrong");

    let root = signed_in("root", "second");
    root.run("user add app --no-password");
    assert_eq!(root.failure("user add app --no-password"), "triq: the user app exists");
    root.run("user grant app --peek ^audit");
    assert!(root.run("user permissions app").ends_with("  ^audit"));
    root.run("user grant app --configure ^app --write-topic a/${clientid} --write-topic b");
    assert!(root.failure("user grant app --read ${client}").contains("placeholder"));
    assert!(root.run("user permissions app").ends_with("app   /      ^app       \"\"     \"\"    a/${clientid}, b  -"));
    let key = root.json("user key create app deploy");
    let app = signed_in(key["api_key"].as_str().unwrap(), key["api_secret"].as_str().unwrap());
    app.run("queue create app1 --backoff 1s 1m");
    assert!(app.run("queue show app1").contains("60000"));
    assert_eq!(app.failure("queue create other"), "triq: no configure permission on the queue");
    assert_eq!(app.failure("queue list"), "triq: this needs the role viewer");
    root.run("user set-role app viewer");
    root.run("user revoke app");
    assert!(app.run("queue list").contains("app1") && app.failure("queue delete app1").contains("configure"));
    root.run("user key delete deploy");
    assert_eq!(root.run("user key list"), "There are no keys.");
    root.run("user delete app");
    assert_eq!(root.run("user list"), "NAME  ROLE           PASSWORD  DEFAULT VHOST\nroot  administrator  true      -");

    let file = folder.path().join("users.json");
    std::fs::write(&file, "").unwrap();
    root.run(&format!("definitions export --users {}", file.display()));
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&file.metadata().unwrap()) & 0o777, 0o600);
    root.feed("user set-password root --new-password-file -", b"third").unwrap();
    let report = signed_in("root", "third").run(&format!("definitions import {}", file.display()));
    assert_eq!(report, "Imported.\nReplaced the password of: root");
    assert!(root.run("user delete root").ends_with("nobody is asked to sign in."));
}

#[test]
fn the_example_configuration_loads_the_same_however_it_was_saved_or_spelt() {
    let (shell, file) = (Shell::default(), tempfile::NamedTempFile::new().unwrap());
    let check = |bytes: &[u8], flag: &str| {
        std::fs::write(&file, bytes).unwrap();
        shell.feed(&format!("config check {}{flag}", file.path().display()), b"")
    };
    // Were all at its default, a file that was not read at all would pass.
    let example = shell.run("config example").replace("= 1h\n", "= 2h\n").replace("= 64MB", "= 3MB") + "\n";
    let expected = check(example.as_bytes(), " --json").unwrap().to_lowercase();
    assert!(expected.contains("\"2h\"") && expected.contains("3145728"));
    let spelt =
        [example.replace("# ", "// "), example.replace(" = ", ": "), example.replace("2h", "2H").replace("MB", "mb")];
    for bytes in saved_other_ways(&example).into_iter().chain(spelt.map(String::into_bytes)) {
        assert_eq!(check(&bytes, " --json").unwrap().to_lowercase(), expected);
    }
    assert_eq!(check(b"node.name = x", "").as_deref(), Ok("The configuration is valid."));
    assert!(check(b"node.name = x", " --strict").is_err());
    let tokens = "authentication = [{\n  mechanism = jwt\n  secret = \"hunter2\"\n}]\n";
    for bytes in saved_other_ways(tokens) {
        assert_eq!(check(&bytes, " --strict").as_deref(), Ok("The configuration is valid."));
    }
    assert!(!check(tokens.as_bytes(), " --json").unwrap().contains("hunter2"));
    assert!(!check(b"authentication.1.secret = hun${ter2}", "").unwrap_err().contains("ter2"));
    let lacking = b"authentication = [{mechanism = password_based, backend = ldap}]";
    let said = check(lacking, "").unwrap();
    assert!(
        said.contains("authentication.1 is not in force: triq has no password_based ldap") && !said.contains("valid")
    );
    assert!(check(lacking, " --strict").is_err());
    assert!(check(b"mq {\n  }\n}", "").unwrap_err().ends_with(":3: this `}` closes nothing"));
    assert!(check(b"admin.password_file = /nonexistent", "").unwrap_err().contains("cannot read /nonexistent"));
}

#[test]
fn completions_know_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(Shell::default().run(&format!("completions {shell}")).contains("redrive"));
    }
}

#[tokio::test]
async fn sources_bans_and_the_table_of_who_is_online_are_managed() {
    let config = r#"admin.password = pw, authentication = [{mechanism = jwt, secret = s}, {mechanism = scram}]"#;
    let triq = triq().config(config).start();
    let shell = Shell::at(triq.http).with("TRIQ_USER", "admin").with("TRIQ_PASSWORD", "pw");
    let connect = async || crate::mqtt::clean("d").login("admin", "pw").try_over(Mqtt::dial(&triq).await).await;
    shell.run("queue create online --topic-filter $SYS/brokers/+/clients/+/+ --last-value --retention infinity");
    assert!(shell.run("queue create signed --sender-headers --json").contains(r#""sender_headers": true"#));

    let device = connect().await.unwrap();
    shell.run("ban add clientid d");
    device.dismissal().await;
    assert!(connect().await.is_err() && shell.run("ban list").contains("clientid"));
    let table: Value = serde_json::from_str(&shell.run("queue peek online --limit 1000 --json")).unwrap();
    assert!(table.as_array().unwrap().len() == 1 && table.to_string().contains("banned"), "{table}");
    let shown = shell.run("user sources");
    assert!(["a shared secret", "triq has no scram", "banned"].iter().all(|part| shown.contains(part)), "{shown}");
}

#[test]
fn each_source_in_the_manual_is_in_force_as_it_is_written() {
    let (folder, manual) = (tempfile::tempdir().unwrap(), include_str!("../../../docs/security.md"));
    let path = |name: &str| folder.path().join(name).display().to_string();
    std::fs::write(path("jwt"), "secret").unwrap();
    let rsa: Value = serde_json::from_str(include_str!("access/rsa.json")).unwrap();
    std::fs::write(path("issuer.pem"), rsa["pem"].as_str().unwrap()).unwrap();
    let examples = manual.split("```hocon\n").filter_map(|rest| rest.split("```").next());
    let examples: Vec<_> = examples.filter(|example| example.starts_with("auth")).collect();
    assert_eq!(examples.len(), 5);
    for example in examples {
        let example = example.replace("/run/secrets/", &path("")).replace("/etc/triq/", &path(""));
        std::fs::write(path("triq.conf"), &example).unwrap();
        let checked = Shell::default().feed(&format!("config check --strict {}", path("triq.conf")), b"");
        assert_eq!(checked.as_deref(), Ok("The configuration is valid."), "{example}");
    }
}
