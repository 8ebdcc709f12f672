# hostler submit examples/epochs.yaml, and then hostler jobs --watch
name: epochs
command: |
  for epoch in $(seq 10); do
    echo "Epoch $epoch/10"
    sleep 1
  done
gpus: 2
