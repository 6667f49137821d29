#include "session/ranks.hpp"

#include <gtest/gtest.h>

#include "session/fold.hpp"
#include "session/model.hpp"

namespace viceroy::session {
namespace {
const Mesh mesh{.labels = {"hosts", "gpus"}, .sizes = {2, 8}};

std::string read(const std::string& text) {
  try {
    return parse_ranks(text, mesh.labels, mesh.sizes).to_string();
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
}

TEST(Ranks, ReadsEveryForm) {
  for (const auto& [text, ranks] :
       std::vector<std::pair<std::string, std::string>>{{"", "0-15"},
                                                        {" 3 ", "3"},
                                                        {"2, 0", "0,2"},
                                                        {"0:8:2", "0,2,4,6"},
                                                        {"14:99", "14,15"},
                                                        {":2,::15", "0,1,15"},
                                                        {"0,1,3-7", "0,1,3-7"},
                                                        {"hosts=1", "8-15"},
                                                        {"gpus=0:2,hosts=1", "8,9"},
                                                        {"gpus=0,2", "0,2,8,10"},
                                                        {"ranks(hosts=1,gpus=(0,2))", "8,10"}})
    EXPECT_EQ(read(text), ranks) << text;
}

TEST(Ranks, NamesTheCauseOfARefusal) {
  for (const auto& [text, cause] : std::vector<std::pair<std::string, std::string>>{
           {"16", "rank 16 is out of range: there are 16"},
           {"gpus=8", "gpus=8 is out of range"},
           {"cpus=0", "no dimension 'cpus': the mesh has hosts, gpus"},
           {"gpus=0,gpus=1", "given twice"},
           {"4:2", "selects none"},
           {"0:8:0", "a step above 0"},
           {"-1", "expected a number at column 1"},
           {"7-3", "ascends"},
           {"1,gpus=2", "do not mix"},
           {"99999999999999999999", "a smaller number"},
           {"gpus=(1", "expected ')'"},
           {"1 2", "expected ','"},
           {"\xff", "'?'"},
           {std::string(2 << 20, '1'), "at most"}})
    EXPECT_NE(read(text).find(cause), std::string::npos) << read(text);
}

TEST(Ranks, ReadsBackTheCoordinatesOfEachRank) {
  for (Rank rank = 0; rank < mesh.count(); ++rank)
    EXPECT_EQ(read(mesh.coordinates(rank)), std::to_string(rank));
}

TEST(Fold, PutsTheOddRanksFirst) {
  const std::vector<std::pair<Rank, std::string>> values{{0, "a"}, {5, "c"}, {1, "a"}, {2, "b"}};
  std::string shown;
  for (const Group& group : fold(values)) shown += group.ranks.to_string() + group.value + " ";
  EXPECT_EQ(shown, "2b 5c 0,1a ");
}
}  // namespace
}  // namespace viceroy::session
