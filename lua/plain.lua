-- Decides the batch's plain checks. If there is nothing else, the script ends here.
--
-- Nearly every step is a query on a key that is new, or holds just the counters of the step's rules, in
-- their order. Those need no searching. A refund's note may follow them, and is carried along.
--
-- A check replies with the state that it found. The caller repeats the step on that state and
-- derives every answer from it, so nothing is computed or formatted here that is not stored.

local CHECK, PEEK, CHARGE = 0, 1, 2
local ON_TIME, CALLERS_CLOCK, LATE = 0, 1, 2

-- The caller has already answered these checks by itself, or is about to.
if timed and now > deadline then return pack('<Bd', LATE, now) end

local values = fetch()
local replies = { pack('<Bd', timed and ON_TIME or CALLERS_CLOCK, now), '', unpack(values) } -- sized at once
local replied = 1
local left, is_left -- work for general.lua, as (reply, step, slot) triples, and its keys

while at <= #program do
  local step_at = at
  take_step()
  if kind > CHARGE then
    local extra = take_number()
    at = at + extra
  end
  for slot = first_slot, last_slot do
    key, replied = KEYS[slot], replied + 1
    local value, is_plain = values[slot], kind <= CHARGE and not (left and is_left[slot])
    local admitted, tried, from, reply, record, kept_until, renews = count

    -- Each rule spends as if the rest will agree. If a later one admits fewer, all are tried again.
    while is_plain and admitted ~= tried do
      tried, from, reply, record, kept_until, chores = admitted, 1, nil, nil, 0, nil
      for position = first_rule, last_rule, RULE_SIZE do
        if position ~= rule_at then
          take_rule(position)
        end
        local lasted = 0
        if not value then
          window = span
          clear(false)
        elseif #value >= from + SIZE - 1 then
          lasted, from = load(value, from)
          is_plain = tag == COUNTER and window == span and from <= #value + 1
        else
          is_plain = false
        end
        if not is_plain or weight == 0 then
          is_plain = false
          break
        end
        if lasted <= now then epoch = seed + replied - 1 end

        advance()
        local units = room(cost)
        if units < cost * count then
          admitted = min(admitted, units < cost and 0 or floor(units / cost))
          is_plain = kind ~= CHARGE and lockout == 0
          if position == first_rule then tried = admitted end
          if not is_plain then break end
        end
        if HAS_VIEW and lasted > now then
          local summary = view(admitted < count and (admitted + 1) * cost - units or 0)
          reply = reply and reply .. summary or summary
        end
        if kind ~= PEEK and admitted * cost > 0 then
          spend(admitted * cost, nil)
          local saved, expires = save()
          local period_start = expires - expires % period
          record = record and record .. saved or saved
          if period_start + period > kept_until then
            kept_until, renews = period_start + period, lasted < period_start
          end
        end
      end
    end

    if is_plain and value and from <= #value then
      is_plain = #value == from + NOTE_SIZE - 1 and value:byte(from) == APPLIED
      if is_plain and record then
        local expires = read('<I6', value, from + 1)
        if expires > now then
          record, kept_until = record .. sub(value, from), max(kept_until, expires)
        else
          renews = true
        end
      end
    end

    if is_plain then
      reply = reply or not HAS_VIEW and value or ''
      if record then
        local is_stored = store(record, value, renews and kept_until)
        if is_stored then values[slot] = record else reply = FOREIGN end
      end
      replies[replied] = reply
    else
      left, is_left, replies[replied] = left or {}, is_left or {}, ''
      left[#left + 1], left[#left + 2], left[#left + 3], is_left[slot] = replied, step_at, slot, true
    end
  end
end

replies[replied + 1] = ''
if not left then return table.concat(replies, '\0', 1, replied + 1) end
