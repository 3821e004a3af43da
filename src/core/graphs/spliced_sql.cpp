#include "core/graphs/spliced_sql.hpp"

#include "core/error.hpp"

#include <algorithm>

namespace trickle::core {

std::size_t SplicedSql::source_of(std::size_t offset) const noexcept {
    auto after = std::ranges::upper_bound(origins, offset, {}, &Origin::at);
    if (after == origins.begin())
        return origins.empty() ? offset : origins[0].source;
    return after[-1].source + std::min(offset - after[-1].at, after[-1].size);
}

Splicer &Splicer::copy(std::size_t begin, std::size_t end) {
    origins_.push_back({text_.size(), begin, end - begin});
    return *this << source_.substr(begin, end - begin);
}

Splicer &Splicer::operator<<(std::string_view words) {
    if (text_.size() + words.size() > max_size)
        throw Error("54001", "the query comes to more than 4 MB of plain SQL",
                    "Give the pattern's elements labels and its edges directions, or lower its quantifiers.");
    text_ += words;
    return *this;
}

Splicer &Splicer::operator<<(const Splicer &other) {
    for (Origin origin : other.origins_)
        origins_.push_back({text_.size() + origin.at, origin.source, origin.size});
    return *this << other.text_;
}

} // namespace trickle::core
