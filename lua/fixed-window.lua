-- A count for the window that began at `start`.

local FORMAT = '<BI5I4I6I6'
local start, used

function size() return 22 end

function load(record)
  tag, window, epoch, start, used = read(FORMAT, record)
  return start + window
end

function clear()
  start, used = now - now % window, 0
end

function advance()
  if now >= start + window then clear() end
end

function room(rule) return rule.limit - used end

function held() return used end

function spend(_, units)
  used = used + units
  if used > MAX_USED then used = MAX_USED end
end

function refund(_, units, spent_in)
  if spent_in == start then used = max(used - units, 0) end
end

function save()
  return pack(FORMAT, COUNTER, window, epoch, start, used), start + window
end
