#include "relay/delivery/change_ids.hpp"

namespace trickle::relay {

std::optional<ChangeName> ChangeName::of(const char *id) {
    std::string_view own = DatumGetCString(DirectFunctionCall1(uuid_out, feed::instance_id())), rest = id;
    if (rest.find(':') != own.size())
        return std::nullopt;
    ChangeName name{.is_own = rest.starts_with(own)};
    rest.remove_prefix(own.size());
    auto take = [&](auto &number, int base, std::string_view separators) {
        rest.remove_prefix(std::min(rest.find_first_not_of(separators), rest.size()));
        auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), number, base);
        rest.remove_prefix(end - rest.data());
        return error == std::errc();
    };
    uint32 high = 0, low = 0;
    bool is_sound = take(name.epoch, 10, ":") && take(high, 16, ":") && take(low, 16, "/") && take(name.xid, 10, ":") &&
                    take(name.ordinal, 10, ":sb") && name.ordinal > 0;
    name.commit_lsn = uint64{high} << 32 | low;
    return is_sound ? std::optional(name) : std::nullopt;
}

} // namespace trickle::relay
