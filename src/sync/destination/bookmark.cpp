#include "sync/destination/bookmark.hpp"

#include <cinttypes>

namespace trickle::sync {

std::optional<Bookmark> Bookmark::parse(const char *text) {
    Bookmark mark;
    const char *at = text;
    auto next = [&](int base) {
        at = strchr(at, '=');
        return at ? strtou64(++at, nullptr, base) : (at = "", 0);
    };
    if (next(10) != format_version)
        return std::nullopt;
    mark.instance = next(16);
    for (int64 *number : {&mark.generation, &mark.token, &mark.seed, &mark.position})
        *number = static_cast<int64>(next(10));
    mark.mark = next(16);
    mark.version = static_cast<int64>(next(10));
    // A number that leaves no room for a greater one was not ours.
    constexpr int64 largest = PG_INT64_MAX / 2;
    bool is_sound = strcmp(mark.text().data(), text) == 0 && mark.token < largest && mark.version < largest;
    return is_sound ? std::optional(mark) : std::nullopt;
}

Bookmark::Text Bookmark::text() const {
    Text text;
    pg_snprintf(text.data(), text.size(),
                "format=%d instance=%" PRIx64 " generation=%" PRId64 " token=%" PRId64 " seed=%" PRId64
                " position=%" PRId64 " mark=%" PRIx64 " version=%" PRId64,
                format_version, instance, generation, token, seed, position, mark, version);
    return text;
}

} // namespace trickle::sync
