# A shop for the tutorial: a database and a web server, each with a volume that is erased with its claim.
apiVersion: v1
kind: Namespace
metadata: {name: shop}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: shop-orders}
spec:
  accessModes: [ReadWriteOnce]
  capacity: {storage: 100Gi}
  claimRef: {namespace: shop, name: orders}
  hostPath: {path: /tmp/holdfast-tutorial-shop-orders}
  persistentVolumeReclaimPolicy: Delete
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: orders, namespace: shop, labels: {app: db}}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 100Gi}}
  storageClassName: ""
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db, namespace: shop, labels: {app: db}}
spec:
  serviceName: db
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec:
      containers: [{name: db, image: "registry.k8s.io/pause:3.10"}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: orders}}]
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: shop-uploads}
spec:
  accessModes: [ReadWriteOnce]
  capacity: {storage: 20Gi}
  claimRef: {namespace: shop, name: uploads}
  hostPath: {path: /tmp/holdfast-tutorial-shop-uploads}
  persistentVolumeReclaimPolicy: Delete
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: uploads, namespace: shop, labels: {app: web}}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 20Gi}}
  storageClassName: ""
---
apiVersion: v1
kind: Secret
metadata: {name: session-key, namespace: shop, labels: {app: web}}
stringData: {key: example}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: shop, labels: {app: web}}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      containers: [{name: web, image: "registry.k8s.io/pause:3.10"}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: uploads}}]
