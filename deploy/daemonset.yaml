# Installs Lazuli as a systemd unit on each labelled node. The pod only installs: deleting it leaves the unit running.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: lazuli
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: lazuli
  template:
    metadata:
      labels:
        app.kubernetes.io/name: lazuli
    spec:
      nodeSelector:
        kubernetes.io/os: linux
        lazuli/enabled: "true"
      tolerations:
        - operator: Exists
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      hostPID: true
      terminationGracePeriodSeconds: 1
      initContainers:
        - name: install
          # Built from deploy/Containerfile. Keep it a plain image: it must start before the snapshotter does.
          image: registry.example/lazuli:0.1.0
          command: [/opt/lazuli/deploy/install-node.sh, /host]
          env:
            - name: LAZULI_FLAGS
              value: ""
          securityContext:
            privileged: true
          volumeMounts:
            - { name: opt, mountPath: /host/opt }
            - { name: bin, mountPath: /host/usr/local/bin }
            - { name: etc, mountPath: /host/etc }
      containers:
        - name: wait
          image: registry.example/lazuli:0.1.0
          command: [sleep, infinity]
          resources:
            requests: { cpu: 1m, memory: 8Mi }
          securityContext:
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
      volumes:
        - { name: opt, hostPath: { path: /opt, type: DirectoryOrCreate } }
        - { name: bin, hostPath: { path: /usr/local/bin, type: DirectoryOrCreate } }
        - { name: etc, hostPath: { path: /etc, type: Directory } }
