-- Runs a batch. Each step is one operation, or `count` equal checks, on one key.
--
-- A check replies with the state that it found. The caller repeats the step on that state and
-- derives every answer from it, so nothing is computed or formatted here that is not stored.

local CHECK, PEEK, CHARGE, REFUND, LOCK, WIPE, RESTORE, DELETE = 0, 1, 2, 3, 4, 5, 6, 7
local ON_TIME, CALLERS_CLOCK, LATE = 0, 1, 2

-- The caller has already answered these checks by itself, or is about to.
if timed and now > deadline then return pack('<Bd', LATE, now) end

local tiers, tier_count, step_count = {}
tier_count, step_count, at = read('<BB', program, at)
for index = 1, tier_count do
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

local values = fetch()

local function fitting(units, cost, count)
  if units >= cost * count then return count end
  return units < cost and 0 or floor(units / cost)
end

local function commit(slot)
  local value, kept_until = serialize()
  if value == '' then return end
  store(value, values[slot], kept_until)
  values[slot] = value
end

local function check(kind, slot, rules, cost, count)
  local reply, rooms = block_note(), {}
  local admitted = blocked > 0 and 0 or count
  for index, rule in ipairs(rules) do
    open(rule)
    rooms[index] = room(rule, cost * rule.weight)
    admitted = min(admitted, fitting(rooms[index], cost * rule.weight, count))
  end
  local spent = kind == CHARGE and cost or kind == CHECK and admitted * cost or 0
  local wanted = kind == CHARGE and cost + 1 or admitted < count and (admitted + 1) * cost or 0
  local lockout = 0
  for index, rule in ipairs(rules) do
    local record, short = open(rule), wanted * rule.weight - rooms[index]
    if record then reply = reply .. (view and view(short) or record) end
    if kind == CHECK and blocked == 0 and short > 0 then lockout = max(lockout, rule.block) end
    if spent * rule.weight > 0 and spend(rule, spent) ~= false then close(rule) end
  end
  if lockout > 0 then blocked = now + lockout end
  if spent > 0 or lockout > 0 then commit(slot) end
  return reply
end

local function operate(kind, slot, rules, cost, count)
  parse(values[slot])
  if kind <= CHARGE then return check(kind, slot, rules, cost, count) end
  if kind == DELETE then
    call('DEL', key)
    return ''
  elseif kind == LOCK then
    blocked = max(blocked, now + cost)
  elseif kind == RESTORE then
    local wiped, own_block, known_block
    wiped, own_block, known_block, at = read('<BBd', program, at)
    if wiped == 1 then reset({}) end
    for _, rule in ipairs(rules) do restore(rule) end
    if known_block > now and (own_block == 1 or reset_until == 0) then blocked = max(blocked, known_block) end
  else
    local serial
    serial, at = read('<d', program, at)
    if not first_time(serial) then return report(rules) end
    if kind == WIPE then
      reset(rules)
    else
      for _, rule in ipairs(rules) do
        local spent_epoch, mark, detail
        spent_epoch, mark, detail, at = read('<I4dd', program, at)
        local counts = rule.weight == 1 and open(rule) and epoch == spent_epoch
        if counts and refund(rule, cost, mark, detail) ~= false then close(rule) end
      end
    end
  end
  commit(slot)
  return report(rules)
end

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
      at, fresh_epoch = from, seed + step
      replies[step + 1] = operate(kind, slot, tiers[tier], cost, count)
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
