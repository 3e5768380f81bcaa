# Trains on two pods, and carries on when one of them is deleted, evicted or lost. See docs/kubernetes.md.
#
#   kubectl create secret generic train --from-literal=secret=$(openssl rand -hex 16)
#   kubectl apply -f job.yaml
#
# Set the image, the volume's claim and the program's arguments. The number of pods stands in three places.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None # gives each pod a name, by which the others find pod 0
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  podReplacementPolicy: Failed # a pod is replaced only once it has saved and gone
  backoffLimit: 10 # how many pods may be replaced
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
      # 137 and 143 are a pod's end by SIGKILL or SIGTERM. With any other status, the wrapper has given up.
      - action: FailJob
        onExitCodes: {operator: NotIn, values: [137, 143]}
  template:
    spec:
      subdomain: train # the Service's name
      restartPolicy: Never
      terminationGracePeriodSeconds: 120 # the time for a save on SIGTERM
      containers:
        - name: train
          image: registry.example/train:1 # has torch and trampoline
          workingDir: /data # has train.py, and gets the checkpoints
          command:
            - trampoline
            - --nnodes=2
            - --nproc-per-node=auto
            - --max-restarts=10
            - --resume-args=--resume latest
            - train.py
          env:
            - name: TRAMPOLINE_SECRET
              valueFrom: {secretKeyRef: {name: train, key: secret}}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: train} # ReadWriteMany, since all pods mount it
        - name: shm # NCCL and loader workers need more than a container's 64 MB
          emptyDir: {medium: Memory}
