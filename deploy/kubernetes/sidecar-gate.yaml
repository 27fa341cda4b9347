# Adds a dormant gate to the pod of sidecar.yaml, so that tracing costs the app next to nothing:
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
        - name: tracer
          securityContext:
            capabilities:
              add: [SYS_ADMIN, SYS_PTRACE, DAC_OVERRIDE]
      containers:
        - name: app
          env:
            - {name: LD_PRELOAD, value: /gate/libtracer_gate.so}
          volumeMounts:
            - {name: gate, mountPath: /gate, readOnly: true}
      volumes:
        - name: gate
          emptyDir: {sizeLimit: 1Mi}
