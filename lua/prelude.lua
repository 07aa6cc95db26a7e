-- A script is this file, one strategy's file, plain.lua, account.lua and general.lua, in that order.
-- docs/storage.md describes what they store; engine/wire.rs writes ARGV[1] and reads the reply.

local call, try = redis.call, redis.pcall
local pack, read = struct.pack, struct.unpack
local floor, min, max = math.floor, math.min, math.max

-- A stored value is a run of entries. Their tags never occur in UTF-8, so no text passes for ours.
local COUNTER, BLOCK, RESET, APPLIED = 245, 246, 247, 248
local FOREIGN = '\255' -- the reply for a key that holds something else

local HORIZON = 3155760000000 -- 100 years: nothing is scheduled further ahead
local MAX_USED = 140737488355328 -- 2^47: where usage saturates, so that it fits six bytes

local program = ARGV[1]
local asks_time, asks_slots, seed, sender, now, deadline, at = read('<BBI4I6dd', program)

-- Redis's clock, read once because it advances within a script. If it is refused, the caller's.
local timed = false
if asks_time == 1 then
  local clock = try('TIME')
  if not clock.err then
    now, timed = clock[1] * 1000 + floor(clock[2] / 1000), true
  end
end

-- floor((a * b + c) / d) and the remainder, exact although a * b may pass 2^53. b, d < 2^40.
local function muldiv(a, b, c, d)
  local total = a * b + c
  if total < 4503599627370496 then
    local rest = total % d
    return (total - rest) / d, rest
  end
  local low = a % d
  local quotient, rest = 0, 0
  for shift = 30, 0, -10 do
    total = rest * 1024 + low * (floor(b / 2 ^ shift) % 1024) + (shift == 0 and c or 0)
    rest = total % d
    quotient = quotient * 1024 + (total - rest) / d
  end
  return quotient + (a - low) / d * b, rest
end

-- Setting a key's expiry costs as much as writing it. So a key is kept to the end of the period, about a
-- sixteenth of its window, in which its usage expires, and most writes can leave the expiry alone.
local function period_of(span)
  return span < 16000 and 1000 or span > 960000 and 60000 or floor(span / 16)
end

-- The text for EX. Formatting a number is dear, so the last is reused. Callers' clocks may disagree, so
-- without Redis's own a key is kept a minute longer.
local last_kept_until, last_lifetime
local function lifetime(kept_until)
  if kept_until ~= last_kept_until then
    local seconds = max((kept_until - now) / 1000, 0) + (timed and 1 or 61)
    last_kept_until, last_lifetime = kept_until, string.format('%d', seconds)
  end
  return last_lifetime
end

-- The key and the counter in hand. Strategies keep their state in locals rather than tables, which
-- spares an allocation for every decision.
local key, tag, window, epoch

-- How values are kept: one string per identifier. A strategy may replace these two.
local function fetch()
  return call('MGET', unpack(KEYS))
end

-- Without `kept_until`, the key keeps its expiry and held a lone counter before as well.
-- False if the key turns out to be foreign: MGET shows a key of another type as missing.
local function store(value, exists, kept_until)
  if not kept_until then return call('SETRANGE', key, '0', value) end
  return call('SET', key, value, exists and 'XX' or 'NX', 'EX', lifetime(kept_until))
end

-- What a strategy defines. The Rust twin of each is in src/strategy.
local size --    (value, at): the length of the counter that starts there
local load --    (record): takes a stored counter in hand; returns when it expires
local clear --   (stored): empties the counter in hand, or starts a new one
local advance -- (rule): lets go of usage that no longer counts
local room --    (rule, cost): how many units checks of this cost may take now
local held --    (rule): how many units still count
local spend --   (rule, units, expires): `expires` is given for usage from an outage
local refund --  (rule, units, mark, detail): like spend, may return false for "do not save"
local save --    (rule): the record to store, and when it expires

-- What a strategy may define.
local view --    (short): a summary to reply with, where the record itself will not do
local pinned --  (): whether an expired record must be kept
local WINDOWS_HELD = 1
