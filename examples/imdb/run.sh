#!/usr/bin/env bash
# Teach distilgpt2 to continue film reviews positively: SFT, a reward model, PPO, and an independent judge.
# Usage: examples/imdb/run.sh REVIEWS.tsv [OUT]. Repeating the command resumes.
set -euo pipefail
here=$(dirname "$0")
reviews=${1:?give a TSV file with the columns Sentiment and Text}
out=${2:-runs/imdb}
data=$out/data
recipe=(--config-path "$here/../../conf" --config-name)

python "$here/prepare.py" "$reviews" "$data"
nemo-aligner sft "${recipe[@]}" imdb_sft --out "$out/sft" \
    --train "$data/sft_train.jsonl" --val "$data/sft_val.jsonl"
nemo-aligner rm "${recipe[@]}" imdb_rm --out "$out/rm" --model "$out/sft/model" \
    --train "$data/pairs_train.jsonl" --val "$data/pairs_val.jsonl"
nemo-aligner ppo "${recipe[@]}" imdb_ppo --out "$out/ppo" --model "$out/sft/model" --reward "$out/rm/model" \
    --train "$data/prompts_train.jsonl" --val "$data/prompts_val.jsonl"

for stage in sft ppo; do
    nemo-aligner generate --model "$out/$stage/model" --input "$data/prompts_val.jsonl" \
        model.inference.length_params.max_length=24 > "$out/$stage.jsonl"
done
python "$here/judge.py" "$out/sft.jsonl" "$out/ppo.jsonl"
