# The least rights for a roll. It also runs without those marked optional.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kops-rolling-update
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kops-rolling-update
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  # Optional: without it, the roll polls.
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [watch]
  # Optional: lets the plan name budgets that would block, and a drain judge pods that come back.
  # Evictions honour budgets either way.
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  # Optional: lets the plan name data that is lost with a node, and volumes that no new node could reach.
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kops-rolling-update
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kops-rolling-update}
subjects:
  - {kind: ServiceAccount, name: kops-rolling-update, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kops-rolling-update
  namespace: kube-system
rules:
  # The lock.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [kops-rolling-update]
    verbs: [get, update]
  # Kubernetes cannot limit a create to one name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  # Optional: shows whether etcd stores writes.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list]
  # Optional: asks each API server whether its etcd member serves; without it, pod readiness decides.
  # It allows a GET to any pod in this namespace.
  - apiGroups: [""]
    resources: [pods/proxy]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kops-rolling-update
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kops-rolling-update}
subjects:
  - {kind: ServiceAccount, name: kops-rolling-update, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kops-rolling-update
  namespace: kube-node-lease
rules:
  # Optional: confirms that a silent node is dead; without it, the Node's condition decides.
  # Needed where port 3990 is closed between control-plane nodes.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kops-rolling-update
  namespace: kube-node-lease
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kops-rolling-update}
subjects:
  - {kind: ServiceAccount, name: kops-rolling-update, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kops-rolling-update
  namespace: default
rules:
  # Optional: Events on the Nodes that are drained and terminated.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kops-rolling-update
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kops-rolling-update}
subjects:
  - {kind: ServiceAccount, name: kops-rolling-update, namespace: kube-system}
