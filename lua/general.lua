-- Carries out the steps that plain.lua left, each on its identifier's whole account.

local LOCK, WIPE, RESTORE, DELETE = 4, 5, 6, 7 -- 3 is a refund

-- How many of the step's checks fit into `units`.
local function fitting(units, each)
  if units >= each * count then return count end
  return units < each and 0 or floor(units / each)
end

local function check(slot)
  local reply, admitted = block_note(), blocked > 0 and 0 or count
  for position = first_rule, admitted > 0 and last_rule or 0, RULE_SIZE do
    open(position)
    admitted = min(admitted, fitting(room(cost * weight), cost * weight))
  end
  local spent = kind == CHARGE and cost or kind == CHECK and admitted * cost or 0
  local wanted = kind == CHARGE and cost + 1 or admitted < count and (admitted + 1) * cost or 0
  local longest = 0
  for position = first_rule, last_rule, RULE_SIZE do
    local record = open(position)
    local short = wanted * weight - room(cost * weight)
    if record then reply = reply .. (HAS_VIEW and view(short) or record) end
    if kind == CHECK and blocked == 0 and short > 0 then longest = max(longest, lockout) end
    if spent * weight > 0 and spend(spent) ~= false then close() end
  end
  if longest > 0 then blocked = now + longest end
  if spent > 0 or longest > 0 then commit(slot) end
  return reply
end

local function operate(slot)
  parse(values[slot])
  if kind <= CHARGE then return check(slot) end
  if kind == DELETE then
    call('DEL', key)
    return ''
  elseif kind == LOCK then
    blocked = max(blocked, now + cost)
  elseif kind == RESTORE then
    local wiped, own_block, known_block = take_three()
    if wiped == 1 then reset(1, 0) end
    for position = first_rule, last_rule, RULE_SIZE do restore(position) end
    if known_block > now and (own_block == 1 or reset_until == 0) then blocked = max(blocked, known_block) end
  elseif not first_time(take_number()) then
    return report()
  elseif kind == WIPE then
    reset(first_rule, last_rule)
  else
    for position = first_rule, last_rule, RULE_SIZE do
      local spent_epoch, mark, detail = take_three()
      local counts = open(position) and weight == 1 and epoch == spent_epoch
      if counts and refund(cost, mark, detail) ~= false then close() end
    end
  end
  commit(slot)
  return report()
end

local taken_at, details_size, details_at
for index = 1, #left, 3 do
  local number, slot = left[index], left[index + 2]
  if left[index + 1] ~= taken_at then
    at, taken_at = left[index + 1], left[index + 1]
    take_step()
    details_size = kind > CHARGE and take_number() or 0
    details_at = at
  end
  at, key, fresh_epoch = details_at + (slot - first_slot) * details_size, KEYS[slot], seed + number
  -- A foreign value fails its own step. Any other error, such as a full or read-only server, fails all.
  local finished, reply = pcall(operate, slot)
  if not finished and reply ~= FOREIGN then error(reply, 0) end
  replies[number] = finished and reply or FOREIGN
end

-- Which slots share a primary, so that the caller can keep a circuit for each.
if asks_slots == 1 then
  local primaries, seen, ranges = {}, 0, {}
  for index, range in ipairs(try('CLUSTER', 'SLOTS')) do
    local primary = range[3][3]
    if not primaries[primary] then primaries[primary], seen = seen, seen + 1 end
    ranges[index] = pack('<HHH', range[1], range[2], primaries[primary])
  end
  replies[replied + 1] = table.concat(ranges) .. replies[replied + 1]
end

return table.concat(replies, '\0')
