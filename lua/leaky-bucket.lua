-- A queue whose next free slot is at `free + part / per` ms. A slot lasts window / limit.

local FORMAT = '<BI5I4I6I5I5'
local free, part, per

function size() return 26 end

function load(record)
  tag, window, epoch, free, part, per = read(FORMAT, record)
  return free + 1
end

function clear()
  free, part, per = now, 0, 0
end

function advance(rule)
  if free < now then
    free, part = now, 0
  elseif part > 0 and per ~= rule.limit then
    free, part = free + 1, 0
  end
  per = rule.limit
end

function held()
  return (muldiv(free - now, per, part + window - 1, window))
end

function room(rule, cost)
  local slots = rule.burst - held()
  if cost == 0 then return slots end
  local slack, borrowed = rule.max_delay - (free - now), 0
  if part > 0 then slack, borrowed = slack - 1, per - part end
  if slack < 0 then return -1 end
  -- A request waits only for its first slot, so the last one admitted may run past the bound.
  local timely = muldiv(slack, per, borrowed, window) + cost
  return timely < slots and timely or slots
end

function spend(_, units)
  if per == 0 then return false end
  local whole
  whole, part = muldiv(units, window, part, per)
  free = free + whole
  if free >= now + HORIZON then free, part = now + HORIZON, 0 end
end

function refund(_, units, ends, ends_part)
  if ends ~= free or ends_part ~= part or per == 0 then return false end
  local whole, rest = muldiv(units, window, 0, per)
  free, part = free - whole, part - rest
  if part < 0 then free, part = free - 1, part + per end
  if free < now then free, part = now, 0 end
end

function save()
  return pack(FORMAT, COUNTER, window, epoch, free, part, per), free + 1
end
