-- An identifier's whole value: a counter for each window, and notes that expire on their own.
--   BLOCK    the identifier is locked out until it expires
--   RESET    missing usage was reset on purpose, so a write-back must not restore it
--   APPLIED  the last refund or reset from `sender`, so that a resend does nothing

local counters, expiries, blocked, reset_until, fresh_epoch
local others, others_until -- other senders' APPLIED notes as they are stored, and when the last expires
local applied, applied_until -- this sender's

local function parse(value)
  counters, expiries, chores, blocked, reset_until = {}, {}, nil, 0, 0
  others, others_until, applied, applied_until = '', 0, 0, 0
  if not value then return end
  if type(value) ~= 'string' or value == '' then error(FOREIGN, 0) end
  local from = 1
  while from <= #value do
    local entry_tag = value:byte(from)
    if entry_tag == COUNTER and from + SIZE - 1 <= #value then
      local expires, ends, is_open = load(value, from)
      if window == 0 or ends > #value + 1 then error(FOREIGN, 0) end
      if expires > now or pinned and pinned() then
        counters[window], expiries[window] = is_open and save(false) or sub(value, from, ends - 1), expires
      end
      from = ends
    elseif entry_tag > COUNTER and entry_tag <= APPLIED and from + NOTE_SIZE - 1 <= #value then
      local _, expires, who, serial, ends = read(NOTE, value, from)
      if expires > now then
        if entry_tag == BLOCK then
          blocked = expires
        elseif entry_tag == RESET then
          reset_until = expires
        elseif who == sender then
          applied, applied_until = serial, expires
        else
          others, others_until = others .. sub(value, from, ends - 1), max(others_until, expires)
        end
      end
      from = ends
    else
      error(FOREIGN, 0)
    end
  end
end

local function last_expiry()
  local latest = max(blocked, reset_until)
  for _, expires in pairs(expiries) do
    if expires > latest then latest = expires end
  end
  return latest
end

local function block_note()
  return blocked > 0 and pack(NOTE, BLOCK, blocked, 0, 0) or ''
end

-- The value to store, and how long to keep it. Counters go in the order that plain.lua expects.
local function serialize()
  local value, latest = '', max(blocked, reset_until, others_until, applied_until)
  local lengths = { (next(counters)) }
  if lengths[1] and next(counters, lengths[1]) then
    for length in next, counters, lengths[1] do lengths[#lengths + 1] = length end
    table.sort(lengths)
  end
  for index = 1, #lengths do
    local expires, step = expiries[lengths[index]], period_of(lengths[index])
    value, latest = value .. counters[lengths[index]], max(latest, expires - expires % step + step)
  end
  local reset_note = reset_until > 0 and pack(NOTE, RESET, reset_until, 0, 0) or ''
  local own_note = applied > 0 and pack(NOTE, APPLIED, applied_until, sender, applied) or ''
  return value .. block_note() .. reset_note .. others .. own_note, latest
end

-- Takes a rule and its counter in hand, and returns the record if there is one.
local function open(position)
  if position ~= rule_at then take_rule(position) end
  local record = counters[span]
  if record then
    if load(record, 1) <= now then epoch = fresh_epoch end
  else
    window, epoch = span, fresh_epoch
    clear(false)
  end
  advance()
  return record
end

local function close()
  counters[window], expiries[window] = save()
end

-- The state as it now stands, for the caller's own copy.
local function report()
  local reply = block_note()
  for position = first_rule, last_rule, RULE_SIZE do
    local record = open(position)
    if record then reply = reply .. (HAS_VIEW and view(0) or record) end
  end
  return reply
end

-- True the first time that this sender's `serial` is seen. A resend cannot outlive the deadline;
-- without Redis's clock there is none, and the note lasts as long as the usage.
local function first_time(serial)
  if applied >= serial then return false end
  applied, applied_until = serial, timed and deadline + 1 or max(last_expiry(), now + 1)
  return true
end

local function wipe(length)
  if not counters[length] then return end
  load(counters[length], 1)
  epoch = fresh_epoch -- so that older checks can no longer be refunded
  slowest, rule_at = 1, 0 -- it may belong to no rule of this call
  clear(true)
  close()
end

-- Empties the counters of a range of rules, or with none all of them, and lifts the block.
local function reset(from, to)
  reset_until, blocked = last_expiry(), 0
  if from > to then
    for length in pairs(counters) do wipe(length) end
  end
  for position = from, to, RULE_SIZE do
    take_rule(position)
    wipe(span)
  end
end

-- Adds the usage that a caller admitted during an outage, or more if Redis has less than the caller
-- knew of. The caller lists all that it knows, oldest first; its own `pending` units are the newest.
local function restore(position)
  local known_epoch, was_reset, pending = take_number(), take_number(), take_number()
  local usage, total = {}, 0
  for _ = 1, take_number() do
    local expires, units = take_number(), take_number()
    if expires > now then usage[#usage + 1], total = { expires, units }, total + units end
  end
  if was_reset == 1 then reset(position, position) end
  if not open(position) then epoch = known_epoch end
  local missing = reset_until > 0 and 0 or total - held()
  local skip = total - min(max(pending, missing), burst * WINDOWS_HELD - held())
  local changed = false
  for _, item in ipairs(usage) do
    local units = min(item[2] - max(skip, 0), room(0))
    skip = skip - item[2]
    if units > 0 then
      spend(units, item[1])
      changed = true
    end
  end
  if changed then close() end
end

local function commit(slot)
  local value, kept_until = serialize()
  if value == '' then return end
  if not store(value, values[slot], kept_until) then error(FOREIGN, 0) end
  values[slot] = value
end
