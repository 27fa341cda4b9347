# Optional. Preloads the gate into the app of sidecar.yaml, so that the agent need not map it. Both
# containers must use the same tracer image.
#   kubectl patch deployment app --patch-file sidecar-gate.yaml
spec:
  template:
    spec:
      initContainers:
        - name: gate
          image: tracer
          args: [gate, install, /gate]
          volumeMounts:
            - {name: gate, mountPath: /gate}
          securityContext:
            runAsUser: 65534
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
      containers:
        - name: app
          env:
            - {name: LD_PRELOAD, value: /gate/libtracer_gate.so}
          volumeMounts:
            - {name: gate, mountPath: /gate, readOnly: true}
      volumes:
        - name: gate
          emptyDir: {sizeLimit: 1Mi}
