# Switches the gate off on every node, so that pods may start without their identity. Delete it to switch the gate on again.
#
# It runs nothing. Kubelet makes the two files before it looks for the image, so it needs no daemon and no registry. A node is
# done when its pod shows ErrImageNeverPull. Once that pod has gone, the node's daemon removes both files.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: bookend-all-gates-off
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: bookend-all-gates-off
  template:
    metadata:
      labels:
        app.kubernetes.io/name: bookend-all-gates-off
        bookend.dev/daemon: "true"
      annotations:
        bookend.dev/tolerate-missing-gate: "true"
    spec:
      hostNetwork: true
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: never-runs
          image: bookend.invalid/none:none
          imagePullPolicy: Never
          volumeMounts:
            - {name: switch, mountPath: /switch, readOnly: true}
            - {name: mark, mountPath: /mark, readOnly: true}
      volumes:
        - {name: switch, hostPath: {path: /var/lib/bookend/gate-off, type: FileOrCreate}}
        - {name: mark, hostPath: {path: /var/lib/bookend/gate-off-by-daemonset, type: FileOrCreate}}
