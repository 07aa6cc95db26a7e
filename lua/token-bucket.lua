-- Usage of `used + part / window` tokens at `time`. It is remembered for 2^hold windows: long
-- enough to drain at the slowest rate that the writer knew of.

local FORMAT = '<BI5I4I6I6I5B'
local time, used, part, expires

local function drain(whole, rest)
  used, part = used - whole, part - rest
  if part < 0 then used, part = used - 1, part + window end
  if used < 0 then used, part = 0, 0 end
end

function size() return 28 end

function load(record)
  local hold
  tag, window, epoch, time, used, part, hold = read(FORMAT, record)
  local span = hold == 0 and window or min(window * 2 ^ hold, HORIZON)
  expires = time + span
  return expires
end

function clear()
  time, used, part, expires = now, 0, 0, now
end

function advance(rule)
  if now >= expires then
    clear()
  elseif now > time then
    drain(muldiv(now - time, rule.limit, 0, window))
    time = now
  end
end

function room(rule)
  return part > 0 and rule.burst - used - 1 or rule.burst - used
end

function held()
  return part > 0 and used + 1 or used
end

function spend(_, units)
  used = used + units
  if used >= MAX_USED then used, part = MAX_USED, 0 end
end

function refund(rule, units, spent_at)
  local refilled, rest = muldiv(max(time - spent_at, 0), rule.limit, 0, window)
  if refilled >= units then return end
  if rest > 0 then drain(units - refilled - 1, window - rest) else drain(units - refilled, 0) end
end

function save(rule)
  local hold, span, drained = 0, window, rule.slowest
  while drained < used or drained == used and part > 0 do
    hold, span, drained = hold + 1, span * 2, drained * 2
  end
  if span > HORIZON then span = HORIZON end
  return pack(FORMAT, COUNTER, window, epoch, time, used, part, hold), time + span
end
