from bulkhead.actors.executor.team import Team


def test_the_team_gives_up_the_cores_it_does_not_get_and_tries_them_again():
    team, queued_s, sizes = Team(8, 0.0, 0.0), 0.0, []
    for second, missing_cores in enumerate([0.2, 2.5, 0.5, 0, 0, 0, 30], start=1):
        queued_s += missing_cores
        team.sample(second, queued_s)
        sizes.append(team.size)
    assert sizes == [8, 5, 4, 4, 4, 8, 1]
