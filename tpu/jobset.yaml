# `tpu/launch gke` fills this in. Every value goes in as JSON, so that text stays text.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: $name
  annotations:
    # Each slice has a node pool to itself.
    alpha.jobset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool
spec:
  failurePolicy:
    maxRestarts: $restarts
    # The first rule that any failed slice matches decides, so a failure counts even if other slices gave up on it.
    rules:
      - name: failed
        action: RestartJobSet
        onJobFailureReasons: [BackoffLimitExceeded]
      - name: preempted
        action: RestartJobSetAndIgnoreMaxRestarts
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: slice
      replicas: $slices
      template:
        spec:
          completionMode: Indexed
          parallelism: $hosts
          completions: $hosts
          backoffLimit: 0 # hosts can only start again together
          podFailurePolicy:
            rules:
              - action: FailJob
                onPodConditions: [{type: DisruptionTarget, status: "True"}]
              - action: FailJob # 75: another host never came, or has gone. 143: SIGTERM
                onExitCodes: {containerName: jaxrl, operator: In, values: [75, 143]}
          template:
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: 600 # to save at an eviction. A Spot preemption allows 15, whatever this says
              serviceAccountName: $service_account
              nodeSelector: $selector
              tolerations:
                - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
              containers:
                - name: jaxrl
                  image: $image
                  imagePullPolicy: Always # a rebuilt image keeps its tag
                  args: $flags
                  env:
                    - {name: JAXRL_EXIT_DELAY, value: $exit_delay} # see worker.sh
                  envFrom: $secrets
                  ports:
                    - containerPort: 8471 # TPU hosts of one slice
                    - containerPort: 8080 # slices
                    - containerPort: 8482 # JAX's coordinator
                  resources:
                    limits:
                      google.com/tpu: $chips_per_host
