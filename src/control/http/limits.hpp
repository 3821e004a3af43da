// Limits on rates.
#pragma once

#include "control/http/clock.hpp"

#include <string>
#include <unordered_map>

namespace trickle::http {

/// It fills at a steady rate, up to its size.
class Bucket {
  public:
    Bucket(double per_second, double size) : per_second_(per_second), size_(size), level_(size) {}

    /// False if it is empty.
    bool take();
    void give_back() { level_ += 1; }
    bool is_empty() { return level() < 1; }
    bool is_full() { return level() >= size_; }

  private:
    double level();

    double per_second_;
    double size_;
    double level_;
    Clock::time_point filled_at_ = Clock::now();
};

/// An access token that has been accepted has a rate of its own. Any other request counts against its address, unless
/// its token turns out to be good. So guessing is slow, and it delays only the first request of each good token from
/// that address.
class RequestRates {
  public:
    explicit RequestRates(int per_second) : full_(per_second, 10.0 * per_second) {}

    bool is_known(const std::string &token) const { return by_token_.contains(token); }
    bool admit(const std::string &token, const std::string &address);
    void accept(const std::string &token, const std::string &address);
    void reject(const std::string &token) { by_token_.erase(token); }
    /// Keeps its memory in bounds.
    void forget_idle();

  private:
    Bucket full_;
    std::unordered_map<std::string, Bucket> by_token_;
    std::unordered_map<std::string, Bucket> by_address_;
};

/// Nobody can prune the audit log, so nobody may flood it. What is left out is counted in the next record.
class RecordBudget {
  public:
    /// For Call::unrecorded.
    std::int64_t offer() { return bucket_.is_empty() ? -1 : unrecorded_; }
    /// A call that carried this offer was refused.
    void spend(std::int64_t offered);

  private:
    Bucket bucket_{1, 200};
    std::int64_t unrecorded_ = 0;
};

} // namespace trickle::http
