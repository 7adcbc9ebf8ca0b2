// k6's side of clients.py: the same requests one after another, timed by k6 alone.
import http from "k6/http";

export const options = { vus: 1, iterations: Number(__ENV.REQUESTS), noConnectionReuse: true };

export default function () {
  const headers = { "Content-Type": "application/json" };
  const response = http.post(`${__ENV.URL}/v1/completions`, __ENV.BODY, { headers });
  const { blocked, sending, waiting, receiving } = response.timings;
  const tokens = Number(response.body.match(/"completion_tokens": ?(\d+)/)[1]);
  // The servers send their headers with the first token, so the first byte stands for it.
  const ttft_ms = blocked + sending + waiting;
  const tpot_ms = receiving / (tokens - 1);
  console.log(JSON.stringify({ ttft_ms, tpot_ms, latency_ms: ttft_ms + receiving }));
}
