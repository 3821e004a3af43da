#include "control/http/limits.hpp"

#include <algorithm>

namespace trickle::http {

namespace {

constexpr std::size_t max_buckets = 20'000;

} // namespace

double Bucket::level() {
    Clock::time_point now = Clock::now();
    level_ = std::min(size_, level_ + per_second_ * std::chrono::duration<double>(now - filled_at_).count());
    filled_at_ = now;
    return level_;
}

bool Bucket::take() {
    return !is_empty() && (level_ -= 1, true);
}

bool RequestRates::admit(const std::string &token, const std::string &address) {
    if (auto known = by_token_.find(token); known != by_token_.end())
        return known->second.take();
    // Past the bound, new addresses share one.
    bool has_own = by_address_.size() < max_buckets || by_address_.contains(address);
    return by_address_.try_emplace(has_own ? address : "", full_).first->second.take();
}

void RequestRates::accept(const std::string &token, const std::string &address) {
    if (by_token_.size() >= max_buckets && !is_known(token))
        return;
    by_token_.try_emplace(token, full_).first->second.take();
    if (auto charged = by_address_.find(address); charged != by_address_.end())
        charged->second.give_back();
}

void RequestRates::forget_idle() {
    for (auto *buckets : {&by_address_, &by_token_})
        for (auto each = buckets->begin(); each != buckets->end() && buckets->size() > max_buckets / 2;)
            each = each->second.is_full() ? buckets->erase(each) : std::next(each);
}

void RecordBudget::spend(std::int64_t offered) {
    if (offered < 0) {
        unrecorded_++;
        return;
    }
    bucket_.take();
    unrecorded_ = std::max<std::int64_t>(unrecorded_ - offered, 0);
}

} // namespace trickle::http
