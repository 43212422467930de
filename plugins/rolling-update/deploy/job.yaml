# A roll that runs inside the cluster. Apply rbac.yaml first, and fill in REGISTRY, CLUSTER_NAME and
# STATE_BUCKET. The pod needs AWS credentials with iam-policy.json, such as a role for its service account.
apiVersion: batch/v1
kind: Job
metadata:
  name: kops-rolling-update
  namespace: kube-system
spec:
  # Only crashes count towards this. Each new pod resumes the roll.
  backoffLimit: 2
  podFailurePolicy:
    rules:
      # The roll was blocked, failed or could not start. Someone must look before it goes on.
      - action: FailJob
        onExitCodes: {containerName: roll, operator: In, values: [1, 2]}
      # It evicted itself to drain its own node, or was told to stop. To end the roll, delete the Job.
      - action: Ignore
        onExitCodes: {containerName: roll, operator: In, values: [3]}
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    metadata:
      labels:
        app: kops-rolling-update
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
    spec:
      serviceAccountName: kops-rolling-update
      restartPolicy: Never
      # Time to remove marks, put nodes back into load balancers and release the lock, with retries.
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: roll
          image: REGISTRY/kops-rolling-update
          args: [--yes]
          env:
            - {name: KOPS_CLUSTER_NAME, value: CLUSTER_NAME}
            # If the store has a prefix, add it here and not in iam-policy.json, which allows any.
            - {name: KOPS_STATE_STORE, value: "s3://STATE_BUCKET"}
            # By these two the roll knows its own node, which goes last in its group, and its own pod.
            - name: KOPS_ROLL_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: KOPS_ROLL_POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
