# A CPU head and autoscaled GPU workers on AWS. See docs/cluster.md.
# Replace the values marked CHANGE first.
cluster_name: securet2i
max_workers: 8
idle_timeout_minutes: 5
auth_mode: token

provider:
  type: aws
  region: us-west-2
  # Private addresses only: reach the cluster from inside its VPC, or through a VPN or bastion.
  use_internal_ips: true
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  container_name: securet2i
  head_image: rayproject/ray:2.61.0-py314-cpu
  worker_image: rayproject/ray:2.61.0-py314-cu130
  pull_before_run: true

available_node_types:
  head:
    resources: {CPU: 0} # Only drivers run here.
    node_config:
      InstanceType: m6i.2xlarge
      # Ray's default image is Ubuntu 18.04, whose NVIDIA driver is too old for CUDA 13. Use the
      # region's "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04)", or another Ubuntu
      # image with Docker, the NVIDIA container toolkit and driver 580 or later.
      ImageId: &image ami-00000000000000000 # CHANGE
      # Ray's default role cannot launch workers that have a profile. This one needs access to your
      # bucket, permission to run, describe, tag and terminate EC2 instances, and iam:PassRole on
      # the workers' role.
      IamInstanceProfile: {Name: securet2i-head} # CHANGE
      # Naming a group stops Ray from creating its own, which opens SSH to everyone. Allow traffic
      # within the group, and SSH from your own network.
      SecurityGroupIds: &groups [sg-00000000000000000] # CHANGE
      SubnetIds: &subnets [subnet-00000000000000000] # CHANGE: a private subnet with a NAT gateway
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge # One 24 GB card with bf16.
      ImageId: *image
      SecurityGroupIds: *groups
      SubnetIds: *subnets
      BlockDeviceMappings: *disk
      IamInstanceProfile: {Name: securet2i-worker} # CHANGE: reads and writes your bucket

head_node_type: head

file_mounts:
  ~/requirements.lock: ./requirements.lock

# Ray's defaults would install a nightly build and open the dashboard on every interface.
setup_commands:
  - pip install -r ~/requirements.lock
head_setup_commands:
  - pip install boto3 -c ~/requirements.lock
worker_setup_commands: []
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_AUTH_MODE=token ray start --head --port=6379 --dashboard-host=127.0.0.1
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
