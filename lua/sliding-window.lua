-- An exact log with one entry, (time, running total), for each millisecond that admitted anything.
--
-- The key is a hash. The record holds the newest entries (the tail); older ones are sealed into
-- pages, one field each. Running totals make every question a search, so the time taken depends
-- neither on a check's cost nor, beyond a logarithm, on how many entries there are or expire.
-- Totals are stored relative to their page's base, and wrap at 2^48.

local FORMAT = '<BI5I4I6I6I6I6I6I5I4I4H'
local WITH_TAIL = FORMAT .. 'c0'
local HEAD = 55 -- bytes before the tail
local ENTRY = 12
local PAGE = 25 -- entries; with its base and Redis's header a page fills a 320-byte allocation
local WRAP = 281474976710656
local SWEEP = 32 -- expired pages deleted per write

local newest, oldest -- the time of the last write, and of the first live entry
local used, gone -- live units, and the running total before them
local first -- index of the first live entry
local swept, last -- the first page not yet deleted, and the tail's page number
local base, tail
local time
local cached_number, cached_page

function fetch()
  local values = {}
  for slot = 1, #KEYS do
    -- Someone else's hash lacks our field. Like an error, which is a table too, it is then foreign.
    values[slot] = try('HGET', KEYS[slot], 'v') or call('EXISTS', KEYS[slot]) == 1 and {}
  end
  return values
end

function store(value, _, kept_until)
  call('HSET', key, 'v', value)
  return not kept_until or call('EXPIRE', key, lifetime(kept_until))
end

local function field(number) return pack('<I5I4', window, number) end

local function page(number)
  if number ~= cached_number then
    cached_number, cached_page = number, call('HGET', key, field(number))
    if not cached_page or #cached_page ~= 6 + PAGE * ENTRY then
      -- Someone has removed it. Its usage then counts for as long as the newest, so none is freed.
      cached_page = pack('<I6', gone) .. string.rep(pack('<I6I6', newest, used), PAGE)
    end
  end
  return cached_page
end

-- The time of entry `index`, and how many live units there are up to and including it.
local function entry(index)
  local offset = index % PAGE
  local number = (index - offset) / PAGE
  if number == last then
    local when, total = read('<I6I6', tail, 1 + offset * ENTRY)
    return when, (base + total - gone) % WRAP
  end
  local sealed = page(number)
  local when, total = read('<I6I6', sealed, 7 + offset * ENTRY)
  return when, (read('<I6', sealed) + total - gone) % WRAP
end

-- The first live index whose entry is later than `after` and reaches past `units`, or the log's end.
-- The answer is nearly always at the front, so strides double from there before they halve.
local function search(after, units)
  local low, high, stride = first, last * PAGE + #tail / ENTRY, 1
  while low < high do
    local probe = min(low + stride - 1, floor((low + high) / 2))
    local when, total = entry(probe)
    if when > after and total > units then
      high = probe
    else
      low, stride = probe + 1, stride * 2
    end
  end
  return low
end

local function empty()
  gone = (gone + used) % WRAP
  used, first, base, tail = 0, last * PAGE, gone, ''
end

-- Drops the entries up to `cutoff`, and any that follow them and were refunded in full.
local function drop(cutoff)
  local index = search(cutoff, 0)
  if index == last * PAGE + #tail / ENTRY then return empty() end
  if index > first then
    local _, expired = entry(index - 1)
    first, used, gone = index, used - expired, (gone + expired) % WRAP
    if expired > 0 then first = search(cutoff, 0) end
  end
  oldest = entry(first)
  if first > last * PAGE then
    first, tail = last * PAGE, tail:sub(1 + (first - last * PAGE) * ENTRY)
  end
end

function size(value, from)
  return #value < from + HEAD - 1 and HEAD or HEAD + read('<H', value, from + HEAD - 2)
end

function load(record)
  tag, window, epoch, newest, oldest, used, gone, base, first, swept, last, tail =
    read(WITH_TAIL, record)
  cached_number = nil
  return newest + window
end

function clear(stored)
  if not stored then used, gone, swept, last, cached_number = 0, 0, 0, 0, nil end
  newest, oldest = stored and now or 0, 0
  empty()
end

function advance()
  time = now > newest and now or newest
  if used == 0 or oldest > time - window then return end
  if newest <= time - window then empty() else drop(time - window) end
end

function room(rule) return rule.limit - used end

function held() return used end

function spend(_, units, expires)
  local when = expires and min(max(expires - window, newest), time) or time
  if units > MAX_USED - used then units = MAX_USED - used end
  if used == 0 then oldest = when end
  if when == newest and #tail > 0 and read('<I6', tail, #tail - ENTRY + 1) == when then
    tail = tail:sub(1, -ENTRY - 1)
  elseif #tail == PAGE * ENTRY then
    call('HSET', key, field(last), pack('<I6', base) .. tail)
    last, base, tail = last + 1, (gone + used) % WRAP, ''
  end
  used, newest = used + units, when
  tail = tail .. pack('<I6I6', when, (gone + used - base) % WRAP)
end

-- `entries` with `units` taken off each total from byte `from` on.
local function lowered(entries, from, units)
  local parts = { entries:sub(1, from - 1) }
  for position = from, #entries, ENTRY do
    local when, total = read('<I6I6', entries, position)
    parts[#parts + 1] = pack('<I6I6', when, (total - units) % WRAP)
  end
  return table.concat(parts)
end

function refund(_, units, spent_at)
  newest = time
  local index = search(spent_at - 1, 0)
  if index == last * PAGE + #tail / ENTRY then return end
  local when, total = entry(index)
  if when ~= spent_at then return end
  local amount = index > first and total - select(2, entry(index - 1)) or total
  units = min(units, amount)
  local number, from = floor(index / PAGE), 1 + index % PAGE * ENTRY
  if number == last then
    tail = lowered(tail, from, units)
    if units == amount then tail = tail:sub(1, from - 1) .. tail:sub(from + ENTRY) end
  else
    call('HSET', key, field(number), lowered(page(number), from + 6, units))
    for later = number + 1, last - 1 do
      local sealed = page(later)
      call('HSET', key, field(later), pack('<I6', (read('<I6', sealed) - units) % WRAP) .. sealed:sub(7))
    end
    base, cached_number = (base - units) % WRAP, nil
  end
  used = used - units
  drop(time - window)
end

function pinned() return swept < last end

function save()
  if (swept + 1) * PAGE <= first then
    local fields = {}
    for number = swept, min(floor(first / PAGE), swept + SWEEP) - 1 do
      fields[#fields + 1] = field(number)
    end
    call('HDEL', key, unpack(fields))
    swept = swept + #fields
  end
  -- Joined rather than packed, since packing copies a string a byte at a time.
  local head = pack(FORMAT, COUNTER, window, epoch, newest, oldest, used, gone, base, first, swept, last, #tail)
  return head .. tail, newest + window
end

-- Enough of the log to answer from: its ends, and when the oldest `short` units will have left.
function view(short)
  local frees = oldest
  if short < 1 or short > used then
    short = 1
  elseif short > 1 then
    frees = entry(search(0, short - 1))
  end
  return pack('<BI5I4dddddd', COUNTER, window, epoch, gone, used, oldest, short, frees, newest)
end
