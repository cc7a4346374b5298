# Scales the Deployment `worker` on the queue `jobs`, whichever protocols fill and drain it. It needs KEDA, and a release
# called triq in the namespace triq. It signs in with the chart's read-only user, so it belongs in that namespace too.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: worker
spec:
  scaleTargetRef:
    name: worker
  minReplicaCount: 0
  maxReplicaCount: 20
  triggers:
    - type: rabbitmq
      authenticationRef:
        name: triq
      metadata:
        # Over HTTP the length is ready plus unacknowledged. Over AMQP it would leave out what workers hold, and they
        # would be stopped in the middle of their jobs.
        protocol: http
        # With the chart's tls.only this is https, on 18084.
        host: http://triq-http.triq.svc:18083
        vhostName: /
        queueName: jobs
        mode: QueueLength
        # Messages for each worker.
        value: "100"
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: triq
spec:
  secretTargetRef:
    - { parameter: username, name: triq-monitor, key: username }
    - { parameter: password, name: triq-monitor, key: password }
