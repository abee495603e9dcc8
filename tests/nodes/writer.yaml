# The first Pod writes its name to the volume, and every Pod prints what it finds there.
apiVersion: apps/v1
kind: Deployment
metadata: {name: writer}
spec:
  selector:
    matchLabels: {app: writer}
  template:
    metadata:
      labels: {app: writer}
    spec:
      terminationGracePeriodSeconds: 1
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: writer
          image: busybox:local
          command:
            - sh
            - -ec
            - test -e /data/note || echo "written by $HOSTNAME" >/data/note; cat /data/note; exec sleep infinity
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: data, mountPath: /data}]
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: orders}
