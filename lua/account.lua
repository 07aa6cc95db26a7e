-- An identifier's whole value: a counter for each window, and notes that expire on their own.
--   BLOCK    the identifier is locked out until it expires
--   RESET    missing usage was reset on purpose, so a write-back must not restore it
--   APPLIED  the last refund or reset from `sender`, so that a resend does nothing

-- The tables serve every key in turn, since making one costs as much as a command.
local lengths, counters, expiries = {}, {}, {} -- the windows in order, and each one's record and expiry
local blocked, reset_until, fresh_epoch
local others -- other senders' APPLIED notes, as they are stored
local applied, applied_until -- this sender's
local needed_until, stored_until -- how long the key must last, and how long it is known to
local just_loaded -- the window of the counter in hand, if nothing has touched it since

-- Puts the counter in hand among the rest.
local function keep(record, expires)
  if not counters[window] then
    lengths[#lengths + 1] = window
    if lengths[2] then table.sort(lengths) end
  end
  counters[window], expiries[window] = record, expires
  local step = period_of(window)
  local period_end = expires - expires % step + step
  if period_end > needed_until then needed_until = period_end end
end

local function parse(value)
  for index = #lengths, 1, -1 do counters[lengths[index]], lengths[index] = nil, nil end
  chores, just_loaded, blocked, reset_until, others = nil, nil, 0, 0, ''
  applied, applied_until, needed_until = 0, 0, 0
  if value and (type(value) ~= 'string' or value == '') then error(FOREIGN, 0) end
  local from, size = 1, value and #value or 0
  while from <= size do
    local entry_tag = value:byte(from)
    if entry_tag == COUNTER and from + SIZE - 1 <= size then
      local expires, ends, is_open = load(value, from)
      if window == 0 or ends > size + 1 then error(FOREIGN, 0) end
      if expires > now or pinned and pinned() then
        keep(is_open and save(false) or sub(value, from, ends - 1), expires)
      end
      from, just_loaded = ends, window
    elseif entry_tag > COUNTER and entry_tag <= APPLIED and from + NOTE_SIZE - 1 <= size then
      local _, expires, who, serial, ends = read(NOTE, value, from)
      if expires > now then
        if entry_tag == BLOCK then
          blocked = expires
        elseif entry_tag == RESET then
          reset_until = expires
        elseif who == sender then
          applied, applied_until = serial, expires
        else
          others = others .. sub(value, from, ends - 1)
        end
        if expires > needed_until then needed_until = expires end
      end
      from = ends
    else
      error(FOREIGN, 0)
    end
  end
  stored_until = needed_until
end

local function last_expiry()
  local latest = max(blocked, reset_until)
  for index = 1, #lengths do latest = max(latest, expiries[lengths[index]]) end
  return latest
end

local function block_note()
  return blocked > 0 and pack(NOTE, BLOCK, blocked, 0, 0) or ''
end

-- Takes a rule and its counter in hand, and returns the record if there is one.
local function open(position)
  if position ~= rule_at then take_rule(position) end
  local record = counters[span]
  if record then
    if just_loaded ~= span then load(record, 1) end
    if expiries[span] <= now then epoch = fresh_epoch end
  else
    window, epoch = span, fresh_epoch
    clear(false)
  end
  just_loaded = nil
  advance()
  return record
end

local function close()
  keep(save(false))
end

-- The state as it now stands, for the caller's own copy.
local function report()
  local reply = block_note()
  for position = first_rule, last_rule, RULE_SIZE do
    if position ~= rule_at then take_rule(position) end
    local record = counters[span]
    if record and HAS_VIEW then
      if just_loaded or window ~= span then open(position) end
      record = view(0)
    end
    if record then reply = reply .. record end
  end
  return reply
end

-- True the first time that this sender's `serial` is seen. A resend cannot outlive the deadline;
-- without Redis's clock there is none, and the note lasts as long as the usage.
local function first_time(serial)
  if applied >= serial then return false end
  applied, applied_until = serial, max(applied_until, timed and deadline + 1 or max(last_expiry(), now + 1))
  return true
end

local function wipe(length)
  if not counters[length] then return end
  if just_loaded ~= length then load(counters[length], 1) end
  epoch, just_loaded = fresh_epoch, nil -- so that older checks can no longer be refunded
  slowest, rule_at = 1, 0 -- it may belong to no rule of this call
  clear(true)
  close()
end

-- Empties the counters of a range of rules, or with none all of them, and lifts the block.
local function reset(from, to)
  reset_until, blocked = last_expiry(), 0
  if from > to then
    for index = 1, #lengths do wipe(lengths[index]) end
  end
  for position = from, to, RULE_SIZE do
    take_rule(position)
    wipe(span)
  end
end

-- Adds the usage that a caller admitted during an outage, or more if Redis has less than the caller
-- knew of. The caller lists all that it knows, oldest first; its own `pending` units are the newest.
local function restore(position)
  local known_epoch, was_reset, pending = take_three()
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

-- Stores the account, in the order that plain.lua expects.
local function commit(slot)
  local value = ''
  for index = 1, #lengths do value = value .. counters[lengths[index]] end
  local reset_note = reset_until > 0 and pack(NOTE, RESET, reset_until, 0, 0) or ''
  local own_note = applied > 0 and pack(NOTE, APPLIED, applied_until, sender, applied) or ''
  value = value .. block_note() .. reset_note .. others .. own_note
  if value == '' then return end
  local kept_until = max(needed_until, blocked, reset_until, applied_until)
  if not store(value, values[slot], kept_until, kept_until > stored_until) then error(FOREIGN, 0) end
  values[slot] = value
end
