//! RESP while a commit is slow, on virtual time: the adapter and a broker in this process, over pipes.

use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::streams::{StreamReadOptions, StreamReadReply};
use redis::{AsyncCommands, AsyncConnectionConfig, RedisConnectionInfo};
use tokio::io::{AsyncWriteExt, DuplexStream};
use triq_core::{Broker, DEFAULT_VHOST, QueueSpec};
use triq_storage::Fault;

use crate::amqp::raw::broker_and_store;

fn dial(broker: &Broker) -> DuplexStream {
    let (near, far) = tokio::io::duplex(64 << 10);
    tokio::spawn(triq_resp::serve(far, ([127, 0, 0, 1], 1).into(), broker.clone()));
    near
}

async fn connect(broker: &Broker) -> MultiplexedConnection {
    let patient = AsyncConnectionConfig::new().set_response_timeout(None);
    let (connection, driver) =
        MultiplexedConnection::new_with_config(&RedisConnectionInfo::default(), dial(broker), patient).await.unwrap();
    tokio::spawn(driver);
    connection
}

#[tokio::test(start_paused = true)]
async fn a_blocking_read_gets_an_entry_that_was_being_stored_when_it_began() {
    for spec in [QueueSpec::stream(), QueueSpec::default()] {
        let (broker, store) = broker_and_store().await;
        broker.queues().declare(DEFAULT_VHOST, "s", spec).await.unwrap();
        let (mut writer, mut reader) = (connect(&broker).await, connect(&broker).await);
        let first: String = writer.xadd("s", "*", &[("n", 1)]).await.unwrap();
        tokio::time::sleep(Duration::from_millis(100)).await;

        store.inject(Fault::Stall(Duration::from_secs(1)));
        let read = async {
            tokio::time::sleep(Duration::from_millis(100)).await;
            let blocking = StreamReadOptions::default().block(60_000);
            reader.xread_options::<_, _, Option<StreamReadReply>>(&["s"], &[first], &blocking).await.unwrap()
        };
        let began = tokio::time::Instant::now();
        let (second, read) = tokio::join!(writer.xadd::<_, _, _, _, String>("s", "*", &[("n", 2)]), read);

        assert_eq!(read.unwrap().keys[0].ids[0].id, second.unwrap());
        assert!(began.elapsed() < Duration::from_secs(2));
    }
}

#[tokio::test(start_paused = true)]
async fn an_element_stays_whose_blocked_client_leaves_while_its_claim_is_stored() {
    for command in ["BLPOP l 1\r\n", "BLPOP other l 0\r\n"] {
        let (broker, store) = broker_and_store().await;
        let mut redis = connect(&broker).await;
        redis.rpush::<_, _, ()>("l", "job").await.unwrap();
        tokio::time::sleep(Duration::from_millis(100)).await;

        store.inject(Fault::Stall(Duration::from_secs(10)));
        let mut impatient = dial(&broker);
        impatient.write_all(command.as_bytes()).await.unwrap();
        tokio::time::sleep(Duration::from_secs(5)).await;
        drop(impatient);
        tokio::time::sleep(Duration::from_secs(6)).await;

        assert_eq!(redis.lrange::<_, Vec<String>>("l", 0, -1).await.unwrap(), ["job"], "{command}");
    }
}
