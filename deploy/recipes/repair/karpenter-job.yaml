# Has Karpenter replace the node. It has not run beside a real Karpenter.
#
#   kubectl apply -f deploy/recipes/repair/karpenter-rights.yaml
#   helm upgrade … --set repair.enabled=true --set-file repair.jobs.replace=deploy/recipes/repair/karpenter-job.yaml
#
# When a Node of its own is deleted, Karpenter drains it and ends the instance, whatever the NodePool's
# disruption budgets say. Give this as repair.jobs.reboot too, to replace a node where others would reboot it.
apiVersion: batch/v1
kind: Job
metadata:
  name: replace
spec:
  activeDeadlineSeconds: 600
  template:
    spec:
      serviceAccountName: gpuwitness-replace
      restartPolicy: Never
      containers:
        - name: ask
          image: curlimages/curl:8.11.1
          command: [sh, -c]
          args:
            - |
              node() {
                account=/var/run/secrets/kubernetes.io/serviceaccount
                curl -fsS --retry 5 --max-time 20 --cacert $account/ca.crt -H "Authorization: Bearer $(cat $account/token)" \
                  "$@" "https://kubernetes.default.svc/api/v1/nodes/$NODE_NAME"
              }
              # Without that finalizer the Node would vanish, and its machine run on.
              node -X GET | grep -q '"karpenter.sh/termination"' || { echo "$NODE_NAME cannot be read, or is not Karpenter's."; exit 75; }
              node -X DELETE >/dev/null || exit 75
