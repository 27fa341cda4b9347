# The agent on every node, tracing every process. Its namespace must allow host pids:
#   kubectl create namespace tracer
#   kubectl label namespace tracer pod-security.kubernetes.io/enforce=privileged
#   kubectl --namespace tracer create secret generic tracer --from-literal=token="$(openssl rand -hex 16)"
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tracer
  namespace: tracer
spec:
  selector:
    matchLabels: {app: tracer}
  template:
    metadata:
      labels: {app: tracer}
    spec:
      hostPID: true
      automountServiceAccountToken: false
      containers:
        - name: tracer
          image: tracer
          args: [agent, --all, --max-overhead, "5"]
          env:
            - {name: TRACER_LISTEN, value: "0.0.0.0:9470"}
            - {name: TRACER_TOKEN_FILE, value: /token/token}
            - {name: TRACER_DIR, value: /recordings}
          ports:
            - {name: tracer, containerPort: 9470}
          readinessProbe:
            httpGet: {path: /healthz, port: tracer}
          volumeMounts:
            - {name: token, mountPath: /token, readOnly: true}
            - {name: recordings, mountPath: /recordings}
          resources:
            requests: {cpu: 50m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [SYS_ADMIN, SYS_PTRACE, DAC_OVERRIDE]
            seccompProfile:
              type: RuntimeDefault
            # The default profile denies access to the files of the node's own processes.
            appArmorProfile:
              type: Unconfined
      volumes:
        - name: token
          secret: {secretName: tracer}
        - name: recordings
          hostPath: {path: /var/lib/tracer, type: DirectoryOrCreate}
