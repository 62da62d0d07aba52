# Status: NOT RUN on a cluster. The variables that it sets are tested in tests/cluster/.
#
#   openssl rand -hex 32 | kubectl create secret generic fnpar --from-file=secret=/dev/stdin
#   kubectl apply -f examples/cluster/kubernetes.yaml
#
# Put in an image that has fnpar, and a claim on a ReadWriteMany volume. Each pod runs a launcher,
# so that all restart together, and a pod that Kubernetes replaces joins again. The launchers
# prove the secret to each other.
#
# To do without the launcher, run `fnpar train` as the command, and set FNPAR_PROCESSES to the
# number of pods and FNPAR_COORDINATOR to fnpar-0.fnpar:29500.
apiVersion: v1
kind: Service
metadata:
  name: fnpar
spec:
  clusterIP: None # Gives pod 0 the name fnpar-0.fnpar.
  publishNotReadyAddresses: true
  selector:
    job-name: fnpar
---
# The ports of JAX and NCCL have no authentication, so only the job's own pods may call them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: fnpar
spec:
  podSelector:
    matchLabels:
      job-name: fnpar
  ingress:
    - from:
        - podSelector:
            matchLabels:
              job-name: fnpar
---
apiVersion: batch/v1
kind: Job
metadata:
  name: fnpar
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 12
  podFailurePolicy:
    rules:
      - action: FailJob # A mistake in the config; trying again cannot help.
        onExitCodes:
          operator: In
          values: [2]
  template:
    spec:
      subdomain: fnpar
      restartPolicy: Never
      terminationGracePeriodSeconds: 120 # Time to save after SIGTERM.
      containers:
        - name: train
          image: YOUR_IMAGE
          command: [sh, -c]
          args:
            - >-
              exec fnpar launch -n 4 --nodes 2 --node-rank "$JOB_COMPLETION_INDEX"
              --coordinator fnpar-0.fnpar:29500 --log-dir /runs/logs
              -- fnpar train digits --out /runs/digits
          env:
            - name: FNPAR_SECRET
              valueFrom:
                secretKeyRef:
                  name: fnpar
                  key: secret
          resources:
            limits:
              nvidia.com/gpu: 4
          volumeMounts:
            - name: runs
              mountPath: /runs
            - name: shared-memory
              mountPath: /dev/shm
      volumes:
        - name: runs
          persistentVolumeClaim:
            claimName: YOUR_CLAIM
        - name: shared-memory # NCCL needs more than the 64 MiB that a container gets.
          emptyDir:
            medium: Memory
            sizeLimit: 8Gi
