# The serving benchmark's own accuracy and cost. docs/serving.md has the method.

.PHONY: bench-client

.deps/k6/bin/k6: FORCE
	@scripts/conda-env.sh .deps/k6 'k6=1.2'

bench-client: build .deps/k6/bin/k6 $(filter .deps/%,$(LLAMA_SERVER) $(MODEL))
	python3 benches/serve/clients.py --kvkeep target/release/kvkeep --k6 .deps/k6/bin/k6 \
	    --llama-server "$(LLAMA_SERVER)" --model "$(MODEL)"
