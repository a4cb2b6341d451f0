# A Ray cluster for hpo on Kubernetes. It has never been run.
# Build the Dockerfile, and push it as IMAGE. The Secret `hpo` holds RAY_AUTH_TOKEN and the three MLFLOW_TRACKING_
# variables, and the claim `sweeps` keeps the sweeps' folders. Then:
#   kubectl port-forward service/hpo-head-svc 8265
#   hpo submit sweep.yaml --address http://127.0.0.1:8265 --set resources.max_concurrent=4
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: hpo}
spec:
  rayVersion: "2.61.0"    # With it, KubeRay's probes use HTTP. Otherwise they call wget, which the image lacks.
  enableInTreeAutoscaling: true
  autoscalerOptions:
    env:
      - &token {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: hpo, key: RAY_AUTH_TOKEN}}}
      - &mode {name: RAY_AUTH_MODE, value: token}
  headGroupSpec:
    rayStartParams: {num-cpus: "0", dashboard-host: 0.0.0.0}
    template:
      spec:
        securityContext: {fsGroup: 1000}
        volumes: [{name: sweeps, persistentVolumeClaim: {claimName: sweeps}}]
        containers:
          - name: head
            image: IMAGE
            envFrom: [{secretRef: {name: hpo}}]
            env: [*token, *mode, {name: HPO_OUTPUT, value: /sweeps}]
            volumeMounts: [{name: sweeps, mountPath: /sweeps}]
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: worker
              image: IMAGE
              env: [*token, *mode]    # Not envFrom, which the init container that waits for the head does not get.
              resources: {limits: {cpu: 4, memory: 16Gi, nvidia.com/gpu: 1}}
