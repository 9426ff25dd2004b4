# A KubeRay job. Replace the image and the bucket, then: kubectl apply -f rayjob.yml
# The image holds Ray 2.61, this package, and this folder as /home/ray/job (see docs/cluster.md).
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: courier-job
spec:
  entrypoint: >-
    rllib train file /home/ray/job/courier-job.yaml --storage-path s3://YOUR-BUCKET/results --resume
  backoffLimit: 3  # each retry gets a new cluster, and --resume goes on from the bucket
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray-head
              image: YOUR-REGISTRY/courier-job:latest
              envFrom:
                - secretRef: {name: bucket-credentials}  # AWS_ACCESS_KEY_ID and so on
              resources:
                requests: {cpu: "2", memory: 4Gi}
                limits: {cpu: "2", memory: 4Gi}
    workerGroupSpecs:
      - groupName: runners
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: YOUR-REGISTRY/courier-job:latest
                envFrom:
                  - secretRef: {name: bucket-credentials}
                resources:
                  requests: {cpu: "2", memory: 4Gi}
                  limits: {cpu: "2", memory: 4Gi}
