// The main pages, while one node of three is down and after the others have taken over.

import assert from "node:assert/strict";

import { eventually } from "./harness.js";
import { story } from "./story.js";

story(
  "the pages tell that a node is down, and show all again once it is evicted",
  { isCluster: true },
  async (operator, triq) => {
    const names = Array.from({ length: 40 }, (_, number) => `q${number + 10}`);
    await Promise.all(names.map((name) => triq.createQueue(name, { topic_filter: "all" })));
    await triq.publish("all", "kept");
    await triq.mqtt("worker");
    const owners = await Promise.all(
      names.map(async (name) => (await triq.api("GET", `v5/queue/${name}/details`)).node),
    );
    const lost = names.filter((_, at) => owners[at].includes(triq.nodes[2].id));
    assert.ok(lost.length > 0);
    await operator.see("3 running");

    triq.harm("isolate", 2);
    await operator.see(`${owners[names.indexOf(lost[0])]} does not answer`);
    await operator.see(`${names.length - lost.length} in ${names.length - lost.length} queues`);
    await operator.go("Nodes");
    await eventually(async () => (await operator.rows([1])).flat().sort(), ["Running", "Running", "Unreachable"]);
    await operator.go("Clients");
    await eventually(() => operator.rows([1]), [["worker"]]);
    await operator.go("Virtual Hosts");
    await operator.see("does not answer");
    await operator.go("Exchanges");
    await operator.see("amq.topic");
    await operator.go("Streams");
    await operator.see("No streams");
    await operator.go("Trace");
    await operator.see("The messages that were lost there are missing here");
    await operator.follow("Live Traffic");
    await operator.press("Start Trace");
    await operator.see("Its traffic is missing here");
    await triq.publish("nowhere", "traced");
    await eventually(() => operator.rows([1, 2], "Events"), [["Unrouted", "nowhere"]]);
    await operator.follow("Where Would This Go?");
    await operator.fill({ Topic: "all" });
    await operator.press("Explain");
    await operator.see("The subscriptions of its clients are missing here");
    await operator.see("40 queues");
    await operator.go("Queues");
    await operator.see(`40 queues · ${names.length - lost.length} ready`);
    await operator.see("does not answer");
    await operator.choose("Unavailable");
    await eventually(
      () => operator.rows([0, 5]),
      lost.map((name) => [name, "–"]),
    );

    triq.harm("crash", 2);
    await operator.follow(lost[0]);
    await eventually(() => operator.rows([3], "Messages"), [["kept"]]);
    await operator.go("Clients", "MQTT Sessions");
    await eventually(() => operator.rows([0, 1]), [["worker", "Connected"]]);
    await operator.go("Overview");
    await operator.see("40 in 40 queues");
    await operator.see("2 running");
  },
);
