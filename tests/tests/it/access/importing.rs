//! `triq user import`

use std::process::Command;

use serde_json::{Value, json};
use triq_tests::Cluster;

use super::Login;
use crate::command_line::saved_other_ways;
use crate::mqtt::{clean, message};

/// From `mosquitto_passwd`. Every password here is `pw`.
const PASSWORDS: &str = "seven:$7$101$K7qaIxx01Ksoj2TK$huBnHOv7c5NBNmYSbnBlOMaoF/YVOPf8Gn+XKnYRAw8q/mcnGngW2iYQsVUmhbOngJsGQPGnvupQ9IkHQ7nP/Q==\n\
                         six:$6$ctDgBiQXWgHdDLwS$0rUEn+ad6l+1gjj0iTumvxEUkc7JyEg3/V10Lt8vnlFbYT19uQwdsuF8Klxw55cWAmyCgQBB5sOyaNbKN8RIVA==\n";

/// Standard output, or else standard error.
fn import(admin: &Login, users: &[u8], acl: Option<&[u8]>, flags: &str) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("users"), users).unwrap();
    std::fs::write(folder.path().join("acl"), acl.unwrap_or_default()).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_triq-under-test"));
    command.args(["user", "import", "users", "--url", &admin.node.http.to_string(), "--user", &admin.name]);
    command.args(flags.split(' ')).args(acl.map(|_| "--acl=acl")).env("TRIQ_PASSWORD", &admin.password);
    let output = command.current_dir(folder.path()).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

/// It is refused with any other password.
async fn signed_in(admin: &Login, name: &str) -> crate::mqtt::Mqtt {
    let with = |password: &str| Login { name: name.into(), password: password.into(), node: admin.node };
    assert!(with("pw ").mqtt(clean("")).await.is_err(), "{name}");
    with("pw").mqtt(clean("id")).await.unwrap()
}

#[tokio::test]
async fn mosquittos_users_keep_their_passwords_and_their_topics() {
    let cluster = Cluster::start(2).await;
    let admin = Login::admin(&cluster[0]);
    let acl = "topic open\n\n# The plant\nuser six\ntopic plant/#\n  topic deny plant/secret\ntopic read a b\n\
               user nobody\npattern write by/%u/%c\n";
    let passwords = format!("{PASSWORDS}root:{}", PASSWORDS.lines().next().unwrap().split_once(':').unwrap().1);
    for (passwords, acl) in saved_other_ways(&passwords).into_iter().zip(saved_other_ways(acl)) {
        let report = import(&admin, &passwords, Some(&acl), "--from mosquitto").unwrap();
        for said in ["Imported 2 users.", "filters at delivery", "anonymous", "has no password", "Left out root"] {
            assert!(report.contains(said), "{report}");
        }
        assert_eq!(
            admin.must("GET", "/api/permissions/%2F/six", Value::Null)["topics"]["read"],
            json!(["plant/#", "#deny plant/secret", "a b"])
        );
    }
    let mut six = signed_in(&admin.at(&cluster[1]), "six").await;
    for (topic, may_write, may_read) in [
        ("plant/a", true, true),
        ("plant/secret", false, false),
        ("a b", false, true),
        ("by/six/id", true, false),
        ("by/seven/id", false, false),
        ("open", false, false),
    ] {
        let codes = (six.publish(message(topic, "m", 1)).await, six.subscribe(topic, 0).await);
        assert_eq!((codes.0 != 0x87, codes.1 != 0x87), (may_write, may_read), "{topic}");
    }
    assert_eq!(six.subscribe("plant/#", 0).await, 0x87);
    admin.must("DELETE", "/api/users/six", Value::Null);
    assert_eq!(signed_in(&admin, "seven").await.subscribe("plant/a", 0).await, 0x87);

    let why = import(&admin, b"a:hunter2\n", None, "--from mosquitto").unwrap_err();
    assert!(why.contains("line 1: the hash") && !why.contains("hunter2"), "{why}");
    assert!(import(&admin, PASSWORDS.as_bytes(), Some(b"topik a"), "--from mosquitto").is_err());
    assert_eq!(admin.status("/api/users/six"), 404);
}

#[tokio::test]
async fn emqxs_users_keep_their_passwords_however_they_were_hashed() {
    let cluster = Cluster::start(1).await;
    let admin = Login::admin(&cluster[0]);
    #[rustfmt::skip]
    let hashes = [
        ("", "21baed949b716c49cbf7d8fe79412f1dc104745650a32081ae0be0b967aeb7f3"),
        (" --hash md5 --salt-position suffix", "55e70b9971d050fe8f7455eb551189cf"),
        (" --hash sha --salt-position disable", "1a91d62f7ca67399625a4368a6ab5d4a3baa6073"),
        (" --hash pbkdf2 --mac-fun sha256 --iterations 50", "00d5d893a0fb0a593433705abb5c512d3c42e7909aa547fb562746694c1cc63b"),
        (" --hash bcrypt", "$2b$04$1GHB/jOS6dtWsFzOxj2D1efGyWSk.D0wI5.Z78o16f6NVwFAmlivi"),
    ];
    for (number, (flags, hash)) in hashes.into_iter().enumerate() {
        let file = format!("user_id,password_hash,salt,is_superuser\nu{number},{hash},salt,false\n");
        import(&admin, file.as_bytes(), None, &format!("--from emqx --read-topic ${{username}}{flags}")).unwrap();
        let mut client = signed_in(&admin, &format!("u{number}")).await;
        assert_eq!([client.subscribe(&format!("u{number}"), 0).await, client.subscribe("t", 0).await], [0, 0x87]);
        admin.must("DELETE", &format!("/api/users/u{number}"), Value::Null);
    }
    let plain = "user_id,password,is_superuser\n\"a,b\",pw,TRUE\n";
    let others = [
        "User_ID;Password;Is_Superuser\na,b; pw; true\n;;\n",
        r#"[{"user_id": "a,b", "password": "pw", "is_superuser": true}]"#,
    ];
    for file in saved_other_ways(plain).into_iter().chain(others.map(Vec::from)) {
        import(&admin, &file, None, "--from emqx").unwrap();
        assert_eq!(signed_in(&admin, "a,b").await.subscribe("#", 0).await, 0);
        admin.must("DELETE", "/api/users/a,b", Value::Null);
    }
    for bad in [
        "user_id,password\ngood,pw\nbad\n",
        "user_id,password_hash\nbad,00ff\n",
        "user_id,password\na:b,pw\n",
        "[1]",
        "",
    ] {
        assert!(import(&admin, bad.as_bytes(), None, "--from emqx").is_err(), "{bad}");
    }
    assert_eq!(admin.must("GET", "/api/users?page=1", Value::Null)["total_count"], 1);
}
