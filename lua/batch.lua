-- Runs a batch. Each step is one operation, or `count` equal checks, on one key.
--
-- A check replies with the state that it found. The caller repeats the step on that state and
-- derives every answer from it, so nothing is computed or formatted here that is not stored.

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
      block = block, slowest = slowest, weight = weight, period = period_of(span),
    }
  end
  local only = count == 1 and rules[1]
  rules.lone = only and only.block == 0 and only.weight == 1 and only
  tiers[index] = rules
end

local values, operate = fetch()

local replies, step, next_step = { pack('<Bd', timed and ON_TIME or CALLERS_CLOCK, now) }, 0, at

local function run()
  while step < step_count do
    local kind, slot, tier, count, extra, cost, from = read('<BBBHI4d', program, next_step)
    step, next_step, key = step + 1, from + extra, KEYS[slot]
    local value, rule, lasted = values[slot], kind == CHECK and tiers[tier].lone
    -- Nearly every step is a plain check on a key that holds that one counter and nothing else.
    -- It needs no account, which makes it three times cheaper.
    if rule and not value then
      window, epoch = rule.window, seed + step
      clear()
    elseif rule and #value > 0 and #value == size(value, 1) then
      lasted = load(value)
      if tag ~= COUNTER or window ~= rule.window then rule = nil end
      if lasted <= now then epoch = seed + step end
    else
      rule = nil
    end
    if rule then
      advance(rule)
      local units = room(rule, cost)
      local admitted = units >= cost * count and count or fitting(units, cost, count)
      local reply = ''
      if lasted and lasted > now then
        reply = view and view(admitted < count and (admitted + 1) * cost - units or 0) or value
      end
      if admitted * cost > 0 then
        spend(rule, admitted * cost)
        local record, expires = save(rule)
        local period_start = expires - expires % rule.period
        store(record, value, not (lasted and lasted >= period_start) and period_start + rule.period)
        values[slot] = record
      end
      replies[step + 1] = reply
    else
      at, operate = from, operate or accountant(values)
      replies[step + 1] = operate(kind, slot, tiers[tier], cost, count, seed + step)
    end
  end
end

-- A foreign value fails its own step. Any other error, such as a full or read-only server, fails all.
while true do
  local finished, problem = pcall(run)
  if finished then break end
  if problem ~= FOREIGN then error(problem, 0) end
  replies[step + 1] = '\255'
end

-- Which slots share a primary, so that the caller can keep a circuit for each.
local ranges = ''
if asks_slots == 1 then
  local primaries, count = {}, 0
  for _, range in ipairs(try('CLUSTER', 'SLOTS')) do
    local primary = range[3][3]
    if not primaries[primary] then primaries[primary], count = count, count + 1 end
    ranges = ranges .. pack('<HHH', range[1], range[2], primaries[primary])
  end
end
replies[step + 2] = ranges

return table.concat(replies, '\0')
