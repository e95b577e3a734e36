#!/bin/bash
# One node of a run, as a Slurm job that queues itself again until the run has finished:
#   P2PD_TOKEN_FILE=~/token P2PD_DATA=corpus.txt sbatch deploy/p2pd.sbatch
# `p2pd` must be on the PATH. Options given to sbatch override those below. See docs/containers.md.
#SBATCH --job-name=p2pd
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -u

job=$SLURM_JOB_ID
export P2PD_HOME=${P2PD_HOME:-${XDG_STATE_HOME:-$HOME/.local/state}/p2pd}
if [ -n "${SLURM_ARRAY_TASK_ID:-}" ]; then
    job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID # one task's plain id names the whole array
    P2PD_HOME=${P2PD_HOME%/}-$SLURM_ARRAY_TASK_ID
fi
export P2PD_LISTEN=${P2PD_LISTEN:-0.0.0.0:0}        # any free port, since jobs share machines
export P2PD_STOP_TIMEOUT=${P2PD_STOP_TIMEOUT:-100s} # within the 120 s of --signal

node="" signal=""
stop() {
    [ "$signal" = TERM ] || signal=$1
    [ -z "$node" ] || kill -TERM "$node" 2>/dev/null
}
trap 'stop USR1' USR1 # the time limit is near
trap 'stop TERM' TERM # cancelled, preempted or requeued: Slurm decides what comes next

p2pd up --until-finished &
node=$!
[ -z "$signal" ] || stop "$signal"
# A signal ends `wait` early, and the end of this script would kill the node.
while kill -0 "$node" 2>/dev/null; do wait "$node"; done
wait "$node"
code=$?

if [ "$signal" = USR1 ] && [ "$code" != 2 ]; then # 2 is a wrong setting, which another try cannot mend
    echo "The time limit is near, so job $job queues again."
    scontrol requeue "$job" && exit 0
    echo "error: Slurm did not requeue the job. Submit it again, and the node goes on where it was." >&2
    exit 1
fi
exit "$code"
