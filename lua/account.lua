-- An identifier's whole value: a counter for each window, and notes that expire on their own.
-- A note is (tag, expires, sender, serial):
--   BLOCK    the identifier is locked out until it expires
--   RESET    missing usage was reset on purpose, so a write-back must not restore it
--   APPLIED  the last refund or reset from `sender`, so that a resend does nothing

local NOTE, NOTE_SIZE = '<BI6I6I6', 19

local counters, expiries, applied, blocked, reset_until, fresh_epoch

local function parse(value)
  counters, expiries, applied, blocked, reset_until = {}, {}, nil, 0, 0
  if not value then return end
  if type(value) ~= 'string' or value == '' then error(FOREIGN, 0) end
  local from = 1
  while from <= #value do
    local kind = value:byte(from)
    local length = kind == COUNTER and size(value, from) or NOTE_SIZE
    if kind < COUNTER or kind > APPLIED or from + length - 1 > #value then error(FOREIGN, 0) end
    if kind == COUNTER then
      local record = value:sub(from, from + length - 1)
      local expires = load(record)
      if window == 0 then error(FOREIGN, 0) end
      if expires > now or pinned and pinned() then
        counters[window], expiries[window] = record, expires
      end
    else
      local _, expires, who, serial = read(NOTE, value, from)
      if expires > now then
        if kind == BLOCK then
          blocked = expires
        elseif kind == RESET then
          reset_until = expires
        else
          applied = applied or {}
          applied[who] = { expires = expires, serial = serial }
        end
      end
    end
    from = from + length
  end
end

local function last_expiry()
  local latest = max(blocked, reset_until)
  for _, expires in pairs(expiries) do
    if expires > latest then latest = expires end
  end
  return latest
end

-- The value to store, and how long to keep it.
local function serialize()
  local value, latest = '', max(blocked, reset_until)
  for span, record in pairs(counters) do
    local expires, period = expiries[span], period_of(span)
    value, latest = value .. record, max(latest, expires - expires % period + period)
  end
  if blocked > 0 then value = value .. pack(NOTE, BLOCK, blocked, 0, 0) end
  if reset_until > 0 then value = value .. pack(NOTE, RESET, reset_until, 0, 0) end
  if applied then
    for who, note in pairs(applied) do
      value, latest = value .. pack(NOTE, APPLIED, note.expires, who, note.serial), max(latest, note.expires)
    end
  end
  return value, latest
end

local function open(rule)
  local record = counters[rule.window]
  if record then
    if load(record) <= now then epoch = fresh_epoch end
  else
    window, epoch = rule.window, fresh_epoch
    clear()
  end
  advance(rule)
  return record
end

local function close(rule)
  counters[window], expiries[window] = save(rule)
end

local function block_note()
  return blocked > 0 and pack(NOTE, BLOCK, blocked, 0, 0) or ''
end

-- The state as it now stands, for the caller's own copy.
local function report(rules)
  local reply = block_note()
  for _, rule in ipairs(rules) do
    local record = open(rule)
    if record then reply = reply .. (view and view(0) or record) end
  end
  return reply
end

-- True the first time that this sender's `serial` is seen. A resend cannot outlive the deadline;
-- without Redis's clock there is none, and the note lasts as long as the usage.
local function first_time(serial)
  applied = applied or {}
  if applied[sender] and applied[sender].serial >= serial then return false end
  applied[sender] = { serial = serial, expires = timed and deadline + 1 or max(last_expiry(), now + 1) }
  return true
end

local function wipe(span)
  if not counters[span] then return end
  load(counters[span])
  epoch = fresh_epoch -- so that older checks can no longer be refunded
  clear(true)
  close({ slowest = 1 })
end

-- Empties the counters of `rules`, or with none all of them, and lifts the block.
local function reset(rules)
  reset_until, blocked = last_expiry(), 0
  if #rules == 0 then
    for span in pairs(counters) do wipe(span) end
  end
  for _, rule in ipairs(rules) do wipe(rule.window) end
end

-- Adds the usage that a caller admitted during an outage, or more if Redis has less than the caller
-- knew of. The caller lists all that it knows, oldest first; its own `pending` units are the newest.
local function restore(rule)
  local known_epoch, was_reset, pending, count
  known_epoch, was_reset, pending, count, at = read('<I4BdB', program, at)
  local usage, total = {}, 0
  for _ = 1, count do
    local expires, units
    expires, units, at = read('<dd', program, at)
    if expires > now then usage[#usage + 1], total = { expires, units }, total + units end
  end
  if was_reset == 1 then reset({ rule }) end
  if not open(rule) then epoch = known_epoch end
  local missing = reset_until > 0 and 0 or total - held(rule)
  local skip = total - min(max(pending, missing), rule.burst * WINDOWS_HELD - held(rule))
  local changed = false
  for _, item in ipairs(usage) do
    local units = min(item[2] - max(skip, 0), room(rule, 0))
    skip = skip - item[2]
    if units > 0 then
      spend(rule, units, item[1])
      changed = true
    end
  end
  if changed then close(rule) end
end

local function commit(slot)
  local value, kept_until = serialize()
  if value == '' then return end
  if not store(value, values[slot], kept_until) then error(FOREIGN, 0) end
  values[slot] = value
end
