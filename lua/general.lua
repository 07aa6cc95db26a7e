-- Carries out the steps that plain.lua left, each on its identifier's whole account.

local LOCK, WIPE, RESTORE, DELETE = 4, 5, 6, 7 -- 3 is a refund

-- How many of `count` checks fit into `units`.
local function fitting(units, cost, count)
  if units >= cost * count then return count end
  return units < cost and 0 or floor(units / cost)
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

for index = 1, #left, 2 do
  local step, kind, slot, tier, count, _, cost = left[index]
  kind, slot, tier, count, _, cost, at = read(STEP, program, left[index + 1])
  key, fresh_epoch = KEYS[slot], seed + step
  -- A foreign value fails its own step. Any other error, such as a full or read-only server, fails all.
  local finished, reply = pcall(operate, kind, slot, tiers[tier], cost, count)
  if not finished and reply ~= FOREIGN then error(reply, 0) end
  replies[step + 1] = finished and reply or FOREIGN
end

-- Which slots share a primary, so that the caller can keep a circuit for each.
if asks_slots == 1 then
  local primaries, count, ranges = {}, 0, {}
  for index, range in ipairs(try('CLUSTER', 'SLOTS')) do
    local primary = range[3][3]
    if not primaries[primary] then primaries[primary], count = count, count + 1 end
    ranges[index] = pack('<HHH', range[1], range[2], primaries[primary])
  end
  replies[step_count + 2] = table.concat(ranges)
end

return table.concat(replies, '\0')
