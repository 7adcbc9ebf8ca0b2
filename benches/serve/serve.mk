# The figures of real traffic in docs/benchmarks.md.

.PHONY: bench-client bench-trace

.deps/k6/bin/k6: FORCE
	@scripts/conda-env.sh .deps/k6 'k6=1.2'

bench-client: build .deps/k6/bin/k6 $(filter .deps/%,$(LLAMA_SERVER) $(MODEL))
	python3 benches/serve/clients.py --kvkeep target/release/kvkeep --k6 .deps/k6/bin/k6 \
	    --llama-server "$(LLAMA_SERVER)" --model "$(MODEL)"

# Every 150th conversation of TRACE, with all its turns. A request's second block names it.
bench-trace: build $(filter .deps/%,$(LLAMA_SERVER) $(MODEL))
	@test -f "$(TRACE)" || { echo "give TRACE=, Mooncake's conversation trace" >&2; exit 1; }
	awk -F'[][,]' '$$6 % 150 == 0' "$(TRACE)" >target/conversations.jsonl
	target/release/kvkeep bench serve --llama-server "$(LLAMA_SERVER)" --model "$(MODEL)" \
	    --trace target/conversations.jsonl --prompt-scale 0.015625 --output-scale 0.01 \
	    --time-scale 0 --concurrency 2 --servers 2 --slots 4 --threads 1 --ram 256MiB \
	    --restart-after $$(($$(wc -l <target/conversations.jsonl) / 2)) \
	    --out target/serving --plot target/serving/plot.svg $(BENCH_ARGS)

include benches/coding-agents/coding-agents.mk
