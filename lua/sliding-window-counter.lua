-- Counts for this window and the one before, which weighs as much as it still overlaps.

local FORMAT = '<BI5I4I6I6I6'
local time, current, previous

WINDOWS_HELD = 2

local function start() return time - time % window end

function size() return 28 end

function load(record)
  tag, window, epoch, time, current, previous = read(FORMAT, record)
  return start() + 2 * window
end

function clear()
  time, current, previous = now, 0, 0
end

function advance()
  if now <= time then return end
  local age = now - start()
  if age >= window then
    current, previous = 0, age < 2 * window and current or 0
  end
  time = now
end

function room(rule)
  return rule.limit - current - muldiv(previous, window - time % window, window - 1, window)
end

function held() return current + previous end

function spend(_, units, expires)
  if expires and expires <= start() + window then
    previous = min(previous + units, MAX_USED)
  else
    current = min(current + units, MAX_USED)
  end
end

function refund(_, units, spent_in)
  if spent_in == start() then
    current = max(current - units, 0)
  elseif spent_in == start() - window then
    previous = max(previous - units, 0)
  end
end

function save()
  return pack(FORMAT, COUNTER, window, epoch, time, current, previous), start() + 2 * window
end
