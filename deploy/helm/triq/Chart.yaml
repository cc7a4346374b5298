apiVersion: v2
name: triq
description: A message broker in which MQTT, Redis and AMQP clients share the same durable queues
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
keywords: [mqtt, amqp, redis, queue, broker, foundationdb]
annotations:
  licenses: MIT
