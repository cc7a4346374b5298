# A FoundationDB for triq that survives the loss of any one machine. Its 11 pods ask for 12 cores and 91 GiB, on at least
# three Kubernetes nodes. It needs the FoundationDB operator, in this namespace or in global mode. That publishes the
# cluster file in the ConfigMap triq-fdb-config:
#
#   helm install triq deploy/helm/triq --set store=foundationdb --set foundationdb.clusterName=triq-fdb
apiVersion: apps.foundationdb.org/v1beta2
kind: FoundationDBCluster
metadata:
  name: triq-fdb
spec:
  # triq's image has the 7.3 client.
  version: 7.3.78
  databaseConfiguration:
    redundancy_mode: double
    storage_engine: ssd-2
  faultDomain:
    key: kubernetes.io/hostname
  processCounts: { storage: 3, log: 4, stateless: 4 }
  routing:
    # So that the cluster file outlives the coordinators' addresses.
    useDNSInClusterFile: true
  processes:
    general:
      volumeClaimTemplate:
        spec:
          resources:
            requests: { storage: 64Gi }
      podTemplate:
        spec:
          serviceAccountName: triq-fdb
          # These, and the two containers' own, meet the restricted Pod Security level.
          securityContext:
            runAsNonRoot: true
            runAsUser: 4059
            runAsGroup: 4059
            fsGroup: 4059
            seccompProfile: { type: RuntimeDefault }
          containers:
            - name: foundationdb
              resources:
                requests: { cpu: "1", memory: 8Gi }
                limits: { memory: 8Gi }
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: { drop: [ALL] }
            - name: foundationdb-kubernetes-sidecar
              resources:
                requests: { cpu: 100m, memory: 256Mi }
                limits: { memory: 256Mi }
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: { drop: [ALL] }
---
# FoundationDB's pods report to the operator through their own annotations.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: triq-fdb
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: triq-fdb
rules:
  - { apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch, update] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: triq-fdb
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: triq-fdb }
subjects:
  - { kind: ServiceAccount, name: triq-fdb }
