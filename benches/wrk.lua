-- Prints a run as one line of JSON.
function done(summary, latency)
  local errors = summary.errors
  io.write(string.format(
    '{"ops":%d,"admitted":%d,"seconds":%f,"p50":%f,"p95":%f,"p99":%f}\n',
    summary.requests, summary.requests - errors.status - errors.read - errors.timeout, summary.duration / 1e6,
    latency:percentile(50) / 1e3, latency:percentile(95) / 1e3, latency:percentile(99) / 1e3
  ))
end
