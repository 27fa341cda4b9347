# The agent in a pod. It outlives a restart of the app's container, so it saves the last state of an
# app that is OOM-killed, and traces the next. First:
#   kubectl create secret generic tracer --from-literal=token="$(openssl rand -hex 16)"
apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  selector:
    matchLabels: {app: app}
  template:
    metadata:
      labels: {app: app}
    spec:
      shareProcessNamespace: true
      containers:
        - name: app
          image: app
      initContainers:
        # The agent starts before the app and stops after it. It has no startup or readiness probe,
        # so it never delays the pod.
        - name: tracer
          image: tracer
          restartPolicy: Always
          args: [agent, --name, app]
          env:
            - {name: TRACER_LISTEN, value: "0.0.0.0:9470"}
            - {name: TRACER_TOKEN_FILE, value: /token/token}
            - {name: TRACER_DIR, value: /recordings}
          ports:
            - {name: tracer, containerPort: 9470}
          volumeMounts:
            - {name: token, mountPath: /token, readOnly: true}
            - {name: recordings, mountPath: /recordings}
          resources:
            requests: {cpu: 10m, memory: 96Mi}
            limits: {memory: 256Mi}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [SYS_ADMIN, SYS_PTRACE, DAC_OVERRIDE]
            seccompProfile:
              type: RuntimeDefault
      volumes:
        - name: token
          secret: {secretName: tracer}
        - name: recordings
          emptyDir: {sizeLimit: 300Mi}
