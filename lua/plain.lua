-- Reads the batch and decides its plain checks. Each step is one operation, or `count` equal checks.
--
-- Nearly every step concerns one limit, on a key that holds that one counter and is to hold no more.
-- If all are, the script ends here: Lua makes each function anew on every call, and making those in
-- the files that follow would cost a lone check more than deciding it.
--
-- A check replies with the state that it found. The caller repeats the step on that state and
-- derives every answer from it, so nothing is computed or formatted here that is not stored.

local CHECK, CHARGE, STEP = 0, 2, '<BBBHI4d' -- 1 is a peek
local ON_TIME, CALLERS_CLOCK, LATE = 0, 1, 2

-- The caller has already answered these checks by itself, or is about to.
if timed and now > deadline then return pack('<Bd', LATE, now) end

local tiers, tier_count, step_count = {}
tier_count, step_count, at = read('<HH', program, at)
for index = 0, tier_count - 1 do
  local rules, count = {}
  count, at = read('<I4', program, at)
  for position = 1, count do
    local span, limit, burst, max_delay, block, slowest, weight
    span, limit, burst, max_delay, block, slowest, weight, at = read('<ddddddB', program, at)
    rules[position] = {
      window = span, limit = limit, burst = burst, max_delay = max_delay,
      block = block, slowest = slowest, weight = weight,
    }
  end
  tiers[index] = rules
end

local values = fetch()
local replies = { pack('<Bd', timed and ON_TIME or CALLERS_CLOCK, now), '', '' }
local left, is_left -- steps for general.lua, as (number, position) pairs, and their keys
local current_tier, rule, period

for step = 1, step_count do
  local kind, slot, tier, count, extra, cost, from = read(STEP, program, at)
  if tier ~= current_tier then
    current_tier, rule = tier, #tiers[tier] == 1 and tiers[tier][1]
    rule = rule and rule.weight == 1 and rule
    period = rule and period_of(rule.window)
  end
  local value, lasted = values[slot]
  local is_plain = rule and kind <= CHARGE and not (left and is_left[slot])
  if is_plain and not value then
    window, epoch = rule.window, seed + step
    clear()
  elseif is_plain and #value > 0 and #value == size(value, 1) then
    lasted = load(value)
    is_plain = tag == COUNTER and window == rule.window
    if lasted <= now then epoch = seed + step end
  else
    is_plain = false
  end

  local units, admitted = 0, count
  if is_plain then
    key = KEYS[slot]
    advance(rule)
    units = room(rule, cost)
    if units < cost * count then
      admitted = units < cost and 0 or floor(units / cost)
      is_plain = kind ~= CHARGE and rule.block == 0
    end
  end

  local reply = ''
  if is_plain then
    if lasted and lasted > now then
      reply = view and view(admitted < count and (admitted + 1) * cost - units or 0) or value
    end
    if admitted * cost > 0 and (kind == CHECK or kind == CHARGE) then
      spend(rule, admitted * cost)
      local record, expires = save(rule)
      local period_start = expires - expires % period
      if store(record, value, not (lasted and lasted >= period_start) and period_start + period) then
        values[slot] = record
      else
        reply = FOREIGN
      end
    end
  else
    left, is_left = left or {}, is_left or {}
    left[#left + 1], left[#left + 2], is_left[slot] = step, at, true
  end
  replies[step + 1], at = reply, from + extra
end

replies[step_count + 2] = ''
if not left then return table.concat(replies, '\0') end
